PYTHON ?= python3
BIN := .venv/bin
# Installing builds the front end, so a change to it is a reason to install again.
SOURCES := pyproject.toml extension/package.json extension/bundle.mjs \
	$(shell find extension/src extension/schema extension/style -type f)
# The virtual environment has a Node of its own.
NPM := PATH="$(abspath $(BIN)):$$PATH" npm --prefix extension
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 \
	--dist loadgroup --no-loadscope-reorder

.PHONY: lab quick test check format wheel docs protocol screenshot reference

lab: .venv/.tour
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks/tour.ipynb $(ARGS)

quick: .venv/.dev
	$(NPM) test
	$(PYTEST) --quick $(ARGS)

test: .venv/.dev
	$(NPM) test
	$(PYTEST) $(ARGS)

check: .venv/.dev docs
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(NPM) run check

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(NPM) run format

wheel: | $(BIN)/pip
	$(BIN)/pip wheel --no-deps --wheel-dir dist .

protocol: .venv/.dev
	$(BIN)/python extension/generate_protocol.py

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

screenshot: .venv/.dev
	$(BIN)/pytest docs/screenshot.py

reference: .venv/.dev
	$(BIN)/python docs/kinds.py

# The pip that comes with Python 3.11 takes minutes to resolve these dependencies.
$(BIN)/pip:
	$(PYTHON) -m venv --upgrade-deps .venv

.venv/.tour: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --editable ".[tour]"
	touch $@

.venv/.dev: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --editable ".[dev]"
	touch $@ .venv/.tour
