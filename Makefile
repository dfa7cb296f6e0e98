# Each target sets up what it needs. PYTHON picks the interpreter that .venv is built from.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet -c constraints.txt
# Many tests wait on other processes, so two run at once. OpenBLAS's idle threads must then not spin.
PYTEST := OPENBLAS_THREAD_TIMEOUT=4 $(BIN)/python -m pytest -n 2 --dist worksteal
PROJECT := pyproject.toml constraints.txt
# Tests start hundreds of processes, each of which would compile instep again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo setup test quick lint bench docs gpu-check pins

demo: .venv/has-core  ## train on real airport weather with 2 ranks
	$(BIN)/instep demo

setup: .venv/has-all .venv/lowest  ## .venv with every extra and the development tools, and the programs that tests drive
	@bash .ci/system-packages

test: lint  ## linter, type checker, import rules and all tests
	$(PYTEST)

quick: setup  ## the tests that are not marked slow
	$(PYTEST) -m "not slow"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup  ## every benchmark beside its rivals
	$(BIN)/python -m benchmarks

docs: setup  ## the manual, as a site in site/
	$(BIN)/mkdocs build --strict

gpu-check:  ## on a machine with CUDA, in the environment that has its torch: GPU tests, then GPU benchmarks
	$(PYTHON) -c "import torch, sys; sys.exit(None if torch.cuda.is_available() else 'torch sees no CUDA device')"
	PYTHONPATH=$(CURDIR)/src $(PYTHON) -m pytest -m gpu $$(grep -rl --include='test_*.py' mark.gpu tests); \
	tests=$$?; PYTHONPATH=$(CURDIR)/src $(PYTHON) -m benchmarks gpu && exit $$tests

pins:  ## pin the versions that .venv holds
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//' | grep -v '^nvidia-' \
		| sed 's/^tensorflow_cpu\(==.*\)/tensorflow\1\n&/' > constraints.txt

# torch goes in first and by its exact version, so that a CPU build is taken where pip is given one.
.venv/has-core: $(PROJECT)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) torch==2.13.0
	$(PIP) --editable .
	touch $@

.venv/has-all: .venv/has-core
	$(PIP) --editable ".[all-but-tensorflow,tensorflow-cpu,dev]"
	touch $@

# The oldest versions that pyproject.toml allows, for the test that runs on them.
.venv/lowest: pyproject.toml | .venv/has-all
	rm -rf $@ $@.partial
	$(BIN)/python -m pip install --quiet --no-deps --target $@.partial $$($(BIN)/python -m tests.release.lowest)
	mv $@.partial $@
