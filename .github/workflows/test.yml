name: test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/environment
      - run: make test

  weekly:
    name: make ${{ matrix.target }}
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        # A job for each stack, since a runner's disk holds only one beside the cached environment.
        target:
          - test-weekly
          - test-install
          - matrix ONLY=source
          - matrix ONLY=2.11
          - matrix ONLY=2.15
          - conformance
          - conformance-modules
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5 # the oldest stack runs on the oldest Python
        with:
          python-version: "3.10"
      - uses: ./.github/actions/environment
      - run: make ${{ matrix.target }}
