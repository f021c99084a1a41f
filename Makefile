PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: serve test test-quick kernels lint clients openapi constraints

serve: $(VENV)/.service
	$(BIN)/marglik serve

# The tests of one file share servers, so each file stays in one process.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test: kernels
	$(PYTEST)

# The first case of each test that is not marked slow.
test-quick: kernels
	$(PYTEST) --quick

# Before the tests, so that their processes do not each compile the same kernels.
kernels: $(VENV)/.development
	$(BIN)/python -c 'from marglik.analysis.warm_up import warm_up; warm_up()'

lint: $(VENV)/.development
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs Java, and Node.js 26 for TypeScript. `make clients CLIENTS=r` needs R with httr2.
clients: $(VENV)/.service
	$(BIN)/python -m tests.clients.check $(CLIENTS)

openapi: $(VENV)/.service
	$(BIN)/python -m marglik.api.openapi > openapi/openapi.json

# Keeps the pins that still fit; `make constraints UPGRADE=--upgrade` moves them all.
constraints: $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.15 --only-binary :all: --all-extras --no-header --no-annotate \
		$(UPGRADE) pyproject.toml --output-file constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.service: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --only-binary :all: --constraint constraints.txt --editable .
	touch $@

$(VENV)/.development: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --only-binary :all: --constraint constraints.txt --editable '.[dask,dev]'
	touch $@ $(VENV)/.service
