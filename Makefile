PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RTX17 := $(VENV)/rtx17
RTX17_PACKAGES := $(foreach part,rtx rtx-cu13 rtx-cu13-libs rtx-cu13-bindings,tensorrt-$(part)==1.7.1.116)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2

.PHONY: demo test lint conformance test-onnx test-gpu test-install bench matrix

demo: $(VENV)/installed $(RTX17)/installed
	$(BIN)/python -m examples.demo --rtx17 $(RTX17)

test: lint $(RTX17)/installed
	$(PYTEST)
	PYTHONPATH=$(RTX17) TRTPARITY_EXPECT_INT8_CONVOLUTION=1 $(PYTEST) -m convolution

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.conformance $(ARGS)

test-onnx: $(VENV)/installed
	TRTPARITY_ALL_ONNX=1 $(BIN)/python -m pytest -q tests/reference

test-gpu: $(VENV)/installed
	@$(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available())" || \
		{ echo "There is no CUDA device, so no test ran and nothing has passed."; exit 1; }
	$(BIN)/python -m pytest -q -p tests.gpu.beside_evaluator tests/gpu tests/scans tests/quantize tests/weights tests/plugin

test-install: $(VENV)/installed
	$(BIN)/python -m matrix.install

matrix: $(VENV)/installed
	$(BIN)/python -m matrix $(ONLY)

bench: $(VENV)/installed $(RTX17)/installed
	$(BIN)/python -m benchmarks --rtx17 $(RTX17) $(ONLY)

$(VENV)/installed: requirements-dev.txt pyproject.toml
	@echo "Installing into $(VENV); the first time takes a few minutes."
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e .
	touch $@

# TensorRT-RTX 1.7 is outside Torch-TensorRT 2.14's pin, so it lies beside the venv's own.
$(RTX17)/installed: | $(VENV)/installed
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(RTX17) $(RTX17_PACKAGES)
	touch $@
