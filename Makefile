PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RESULT ?= gpu-check.json

# The CuPy extra for this machine's GPU, if it has one. V100 (7.0) needs CUDA 12.
GPU := $(shell nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null \
	| awk -F', ' 'NR == 1 && NF == 2 {print ($$1 + 0 >= 7.5 && $$2 + 0 >= 580) ? "cuda13" : "cuda12"}')

.PHONY: demo test lint sass test-real gpu-check

demo: $(VENV)/.plain
	$(BIN)/python examples/demo.py

test: lint sass
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p qpack -p benchmarks -p examples

sass: $(VENV)/.dev
	$(BIN)/python -m tests.sass

# make test-real GGUF=model.gguf
test-real: $(VENV)/.dev
	test -f "$(GGUF)"
	QPACK_TEST_GGUF="$(GGUF)" $(BIN)/pytest -q -m real_model

gpu-check:
	$(PYTHON) -m tests.gpu_check "$(RESULT)"

$(VENV)/.plain: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e '.$(if $(GPU),[$(GPU)])'
	touch $@

$(VENV)/.dev: $(VENV)/.plain
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
