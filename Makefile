PYTHON ?= python3
VENV ?= .venv
PINS ?=
TABLES ?=
BIN := $(VENV)/bin
SNIPPETS := tests/test_docs.py::test_snippets_run
BENCHMARK := $(BIN)/python -m benchmarks $(if $(TABLES),--tables $(TABLES))

.PHONY: demo test snippets lint docs benchmark accelerator

demo: $(VENV)/.has-base
	$(BIN)/jaxffn train penguins --out $(VENV)/penguins.safetensors

test: $(VENV)/.has-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --deselect $(SNIPPETS)

snippets: $(VENV)/.has-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 $(SNIPPETS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.has-base
	$(BIN)/python docs/generate.py

benchmark: $(VENV)/.has-benchmark
	$(BENCHMARK)

# The tests and the benchmark, on whichever accelerator this machine has.
ACCELERATOR ?= $(if $(shell command -v nvidia-smi),cuda,$(if $(wildcard /dev/accel* /dev/vfio/0),tpu,base))
accelerator: $(VENV)/.has-$(ACCELERATOR) $(VENV)/.has-test $(VENV)/.has-benchmark
	$(BIN)/pytest -q
	$(BENCHMARK)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".$(if $(filter base,$*),,[$*])" $(PINS)
	touch $@
