# `make demo` and `make test` do all their own set-up, in .venv. They need Python 3.11 or later,
# and the tests need g++.

PYTHON ?= python3
BIN := .venv/bin

# CUDA 13 needs driver 580 and compute capability 7.5. With no GPU, this is empty.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NR == 1 && /^[0-9]/ { print (($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda13" : "cuda12") }')

.PHONY: demo test

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py

test: .venv/$(if $(CUDA),test-tools,test).installed
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 -m "not slow"

# The package, with the extra for this machine's GPU, and one dependency group of pyproject.toml.
.venv/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --group $* --editable ".$(if $(CUDA),[$(CUDA)])"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
