PYTHON ?= python3
VENV ?= .venv
# A requirement for torch, with any pip options, that is installed first. By default pip chooses.
TORCH ?=

BENCHMARKS ?= capture edits probes generation patching scale interfaces

BIN := $(VENV)/bin
PEERS := $(VENV)/peers/bin
SLOW = PATH="$(abspath $(PEERS)):$$PATH" $(PEERS)/pytest -q

.PHONY: demo test test-browser test-slow lint validate benchmark peers

demo: $(VENV)/.installed
	$(BIN)/evaldetect demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow and not browser"

test-browser: $(VENV)/.installed-dev
	$(BIN)/pytest -q tests/display

# Tiny models run side by side, a thread each. The demo and what follows it then get every core.
test-slow: peers
	OMP_NUM_THREADS=1 $(SLOW) -n 2 --dist loadfile tests/peers tests/manual/test_snippets.py tests/scale/test_faults.py
	$(SLOW) tests/manual/test_manual.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

validate: $(VENV)/.installed
	$(BIN)/python validation/run.py $(ARGS)

# One at a time, so that none is timed beside another.
benchmark: peers
	for name in $(BENCHMARKS); do $(PEERS)/python benchmarks/$$name.py $(ARGS) || exit; done

# TransformerLens needs an older transformers, so what uses it gets an environment of its own.
peers:
	$(MAKE) VENV=$(VENV)/peers $(VENV)/peers/.installed-peers

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(if $(TORCH),$(BIN)/pip install -q $(TORCH))
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
