PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench docs

demo: $(VENV)/.installed
	$(BIN)/jaxsl bias-variance --problem sine --n-train 100 --model linear --grid degree=0..9 \
		--replicates 100000 --plot sine.png

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile $(TESTS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks

# What the API page lists, for Sphinx. "()" hides the constructor of a class that only jaxsl makes. The names that are
# excluded have a place in another section, or are members that a user has no need to look up.
define API_OUTLINE
API
===

Written from the docstrings by `make docs`.

jaxsl
-----
.. automodule:: jaxsl
   :members:
   :exclude-members: Fit, Status, Study, distinct_rows, partition, pool, rows, sets, size

Results
-------
.. autoclass:: jaxsl.Study()
   :members:
.. autoclass:: jaxsl.studies.selection.result.CrossValidation()
   :members:
.. autoclass:: jaxsl.studies.simulate.Simulation()
   :members:
.. autoclass:: jaxsl.studies.variance.variance_split.VarianceSplit()
   :members:
.. autoclass:: jaxsl.Fit()
   :members:
   :exclude-members: categories, extent, identity
.. autoclass:: jaxsl.studies.fits.result.RegressionFit()
   :members:
.. autoclass:: jaxsl.studies.fits.result.ClassifierFit()
   :members:
.. autoclass:: jaxsl.studies.fits.generative.GaussianFit()
   :members:
.. autoclass:: jaxsl.studies.fits.generative.NetworkFit()
   :members:
.. autoclass:: jaxsl.Status()
   :members: advice, code

jaxsl.decision
--------------
.. automodule:: jaxsl.decision
   :members:
   :exclude-members: bayes_error, decide, posterior, above, below, stderr, value

jaxsl.features
--------------
.. automodule:: jaxsl.studies.selection.features
   :members:

jaxsl.metrics
-------------
.. automodule:: jaxsl.studies.fits.metrics
   :members:

jaxsl.outliers
--------------
.. automodule:: jaxsl.studies.fits.outliers
   :members:

jaxsl.problems
--------------
.. automodule:: jaxsl.sources.problems
   :members:

jaxsl.tuning
------------
.. automodule:: jaxsl.studies.selection.tuning
   :members:

jaxsl.sklearn
-------------
.. automodule:: jaxsl.sklearn
   :members:
   :exclude-members: set_fit_request, set_score_request
endef
export API_OUTLINE
API_PAGE ?= docs/api.md
API_BUILD ?= build/api

docs: $(VENV)/.installed-dev
	mkdir -p "$(API_BUILD)"
	echo "$$API_OUTLINE" > "$(API_BUILD)/index.rst"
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
