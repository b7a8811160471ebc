PYTHON ?= python3
VENV ?= .venv
# A requirement for torch, with any pip options, that is installed first. By default pip chooses.
TORCH ?=

BIN := $(VENV)/bin

.PHONY: demo test test-slow lint validate benchmark

demo: $(VENV)/.installed
	$(BIN)/evaldetect demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m "not slow"

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

validate: $(VENV)/.installed
	$(BIN)/python validation/run.py $(ARGS)

# TransformerLens needs an older transformers, so the benchmarks get an environment of their own.
benchmark:
	$(MAKE) VENV=$(VENV)/peers $(VENV)/peers/.installed-benchmarks
	$(VENV)/peers/bin/python benchmarks/capture.py $(ARGS)
	$(VENV)/peers/bin/python benchmarks/patching.py

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(if $(TORCH),$(BIN)/pip install -q $(TORCH))
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
