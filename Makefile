PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RTX17 := $(VENV)/rtx17
SIDE := $(VENV)/side-libraries
RTX17_PACKAGES := $(foreach part,rtx rtx-cu13 rtx-cu13-libs rtx-cu13-bindings,tensorrt-$(part)==1.7.1.116)
# Each build frees its memory and the next one faults it in again, which took an eighth of the tests' time.
KEEP_FREED_MEMORY := MALLOC_TRIM_THRESHOLD_=2000000000 MALLOC_MMAP_THRESHOLD_=2000000000
PYTEST := OMP_NUM_THREADS=1 $(KEEP_FREED_MEMORY) $(BIN)/python -m pytest -q -n 2 --dist worksteal

# `make test-gpu TENSORRT=standard` is for the GPUs that TensorRT-RTX does not run on.
TENSORRT ?= rtx
STANDARD := .matrix/standard
GPU_VENV_rtx := $(VENV)
GPU_VENV_standard := $(STANDARD)
GPU_VENV = $(or $(GPU_VENV_$(TENSORRT)),$(error TENSORRT is "$(TENSORRT)"; pass rtx or standard))
GPU_TESTS := $(addprefix tests/,gpu targets scans quantize weights plugin call decoding conformance/test_witnesses.py)

.PHONY: environment demo test test-rtx17 test-side-libraries test-weekly lint conformance conformance-modules random-programs test-onnx test-large test-gpu test-install bench matrix

demo: $(VENV)/installed $(RTX17)/installed
	PYTHONPATH=$(RTX17) $(BIN)/python -m examples.demo

environment: $(VENV)/installed $(RTX17)/installed $(SIDE)/installed

test: environment
	$(MAKE) -j 2 test-side-libraries lint test-rtx17
	$(PYTEST) -m "not weekly and not side_library"

# One process, since lint runs beside it. Collecting the other files would take as long as these tests.
test-rtx17: environment
	PYTHONPATH=$(RTX17) TRTPARITY_EXPECT_INT8_CONVOLUTION=1 $(PYTEST) -n 0 --dist no -m convolution \
		$(shell grep -rl --include='*.py' mark.convolution tests)

test-side-libraries: environment
	PYTHONPATH=$(SIDE) HF_HUB_OFFLINE=1 YOLO_OFFLINE=1 YOLO_CONFIG_DIR=$(abspath $(SIDE)) \
		$(PYTEST) -n 0 --dist no -m side_library tests/recipes

test-weekly: $(VENV)/installed
	$(PYTEST) -m "weekly or hypothesis" --hypothesis-profile long

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.conformance $(ARGS)

conformance-modules: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.conformance.modules $(ARGS)

random-programs: $(VENV)/installed
	OMP_NUM_THREADS=1 $(KEEP_FREED_MEMORY) $(BIN)/python -m tests.random_programs $(ARGS)

test-onnx: $(VENV)/installed
	TRTPARITY_ALL_ONNX=1 $(BIN)/python -m pytest -q tests/reference

test-large: $(VENV)/installed
	$(BIN)/python -m benchmarks.saving --large

test-gpu: $(if $(GPU_PYTHON),,$(GPU_VENV)/installed)
	$(or $(GPU_PYTHON),$(GPU_VENV)/bin/python) -m pytest -q --tb=short \
		-p tests.gpu.beside_evaluator -p tests.gpu.summary $(or $(ONLY),$(GPU_TESTS))

test-install: $(VENV)/installed
	$(BIN)/python -m matrix.install

matrix: $(VENV)/installed
	$(BIN)/python -m matrix $(ONLY)

bench: environment
	$(BIN)/python -m benchmarks --rtx17 $(RTX17) --diffusers $(SIDE) $(ONLY)

$(VENV)/installed: requirements-dev.txt pyproject.toml
	@echo "Installing into $(VENV); the first time takes a few minutes."
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e .
	touch $@

# The same environment, with standard TensorRT in place of TensorRT-RTX.
$(STANDARD)/installed: requirements-dev.txt pyproject.toml
	test -x $(STANDARD)/bin/python || $(PYTHON) -m venv $(STANDARD)
	sed 's/^torch-tensorrt-rtx/torch-tensorrt/' requirements-dev.txt > $(STANDARD)/requirements.txt
	$(STANDARD)/bin/python -m pip install --quiet -r $(STANDARD)/requirements.txt -e '.[tensorrt]'
	touch $@

# For the recipes and the benchmarks. In the venv itself, ModelOpt would import diffusers in every compile.
# Ultralytics' own list of dependencies has an OpenCV that needs a display's libraries.
$(SIDE)/installed: | $(VENV)/installed
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --upgrade --target $(SIDE) \
		'diffusers==0.44.*' 'ultralytics==8.4.*' opencv-python-headless
	touch $@

# TensorRT-RTX 1.7 is outside Torch-TensorRT 2.14's pin, so it lies beside the venv's own.
$(RTX17)/installed: | $(VENV)/installed
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(RTX17) $(RTX17_PACKAGES)
	touch $@
