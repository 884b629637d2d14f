name: environment
description: Restores .venv from the cache, or installs it and fills the cache

runs:
  using: composite
  steps:
    - name: Make room for PyTorch's CUDA wheels
      shell: bash
      run: |
        sudo rm -rf /usr/local/lib/android /usr/share/dotnet
        echo PIP_NO_CACHE_DIR=1 >> "$GITHUB_ENV"
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.11"
    - id: cache
      uses: actions/cache/restore@v4
      with:
        path: .venv
        key: venv-${{ runner.os }}-${{ steps.python.outputs.python-version }}-${{ hashFiles('requirements-dev.txt', 'pyproject.toml', 'Makefile') }}
    # A checkout is newer than the cache, so make would install everything again.
    - if: steps.cache.outputs.cache-hit == 'true'
      shell: bash
      run: touch .venv/installed
    - shell: bash
      run: make environment
    # Saved before the tests, so that a failing run fills the cache too.
    - if: steps.cache.outputs.cache-hit != 'true'
      uses: actions/cache/save@v4
      with:
        path: .venv
        key: ${{ steps.cache.outputs.cache-primary-key }}
