PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint bench docs

demo: $(VENV)/.installed
	$(BIN)/jaxsl bias-variance --problem sine --n-train 100 --model linear --grid degree=0..9 \
		--replicates 100000 --plot sine.png

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow" $(TESTS)

test-all: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile $(TESTS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks

# docs/api-outline.rst lists what is on the page. There, "()" hides the constructor of a class that only jaxsl makes.
API_PAGE ?= docs/api.md
API_BUILD ?= build/api

docs: $(VENV)/.installed-dev
	mkdir -p "$(API_BUILD)"
	cp docs/api-outline.rst "$(API_BUILD)/index.rst"
	$(BIN)/python -m sphinx --quiet --fail-on-warning --fresh-env --isolated --builder markdown \
		-D extensions=sphinx.ext.autodoc,sphinx.ext.napoleon,sphinx_markdown_builder \
		-D autodoc_inherit_docstrings=0 -D autodoc_typehints=none \
		-D add_module_names=0 -D default_role=code -D napoleon_use_ivar=1 -D smartquotes_action=D \
		"$(API_BUILD)" "$(API_BUILD)/out"
	cp "$(API_BUILD)/out/index.md" "$(API_PAGE)"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
