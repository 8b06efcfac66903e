# make demo   Open the demo notebook in JupyterLab.    ARGS go to JupyterLab: ARGS="--port 9000"
# make test   Lint, check types and run the tests.     ARGS go to pytest:     ARGS="-k record"
#
# Each sets up a virtual environment of its own. PYTHON=... chooses the interpreter for that.

PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11 python; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)

DEMO := .venv-demo
DEV := .venv

# Packages are installed uncompiled, which is quicker as long as Python may cache what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint format clean

demo: $(DEMO)/.installed
	$(DEMO)/bin/python -m epviz demo -- $(ARGS)

test: lint
	chromium="$$($(DEV)/bin/python scripts/chromium.py)" && EPVIZ_CHROMIUM="$$chromium" \
		$(DEV)/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: $(DEV)/.installed
	$(DEV)/bin/python -m ruff check .
	$(DEV)/bin/python -m ruff format --check .
	$(DEV)/bin/python -m mypy epviz

format: $(DEV)/.installed
	$(DEV)/bin/python -m ruff check --fix-only .
	$(DEV)/bin/python -m ruff format .

clean:
	rm -rf $(DEMO) $(DEV) .mypy_cache .pytest_cache .ruff_cache build dist

$(DEMO)/.installed: EXTRAS := pettingzoo
$(DEV)/.installed: EXTRAS := dev
$(DEMO)/.installed $(DEV)/.installed: pyproject.toml constraints.txt
	$(if $(PYTHON),,$(error epviz needs Python 3.11 or newer. Install it, or pass PYTHON=/path/to/it))
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --no-compile -c constraints.txt -e ".[$(EXTRAS)]"
	touch $@
