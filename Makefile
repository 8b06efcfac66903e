# make demo   Open the demo notebook in JupyterLab.    ARGS go to JupyterLab: ARGS="--port 9000"
# make test   Lint, check types and run the tests.     ARGS go to pytest:     ARGS="-k record"
#
# `make test` includes `make test-lowest`: quick tests, on the lowest versions in pyproject.toml.
# Each sets up a virtual environment of its own. PYTHON=... chooses the interpreter for that.

PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11 python; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)

DEMO := .venv-demo
DEV := .venv
LOWEST := .venv-lowest

# The lowest versions have wheels only for the lowest Python.
PYTHON_311 := $(shell for python in $(PYTHON) python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))' 2>/dev/null \
	&& echo $$python && break; done)

QUICK := tests/engine --ignore tests/engine/test_laws.py tests/io tests/envs tests/drawing \
	tests/debugger/test_session.py tests/course/test_sandbox.py tests/test_api.py \
	tests/test_cli_check.py tests/test_cli_export.py tests/test_sharing.py tests/test_testing.py

# Packages are installed uncompiled, which is quicker as long as Python may cache what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-lowest lint chromium format clean

demo: $(DEMO)/.installed
	$(DEMO)/bin/python -m epviz demo -- $(ARGS)

# The three steps before pytest run side by side. The files run in the order of their names, so the
# browser's, which are few and slow, come first and share a JupyterLab.
test:
	$(MAKE) --no-print-directory -j 3 lint test-lowest chromium
	chromium="$$($(DEV)/bin/python scripts/chromium.py)" && EPVIZ_CHROMIUM="$$chromium" \
		$(DEV)/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile \
		--no-loadscope-reorder $(ARGS)

ifeq ($(PYTHON_311),)
test-lowest:
	@echo "The lowest versions were NOT tested: that needs Python 3.11, and none was found."
else
test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/python -m pytest -p tests.lowest -q -rfE -n 2 --dist loadfile $(QUICK)
endif

lint: $(DEV)/.installed
	$(DEV)/bin/python -m ruff check .
	$(DEV)/bin/python -m ruff format --check .
	$(DEV)/bin/python -m mypy epviz

chromium: $(DEV)/.installed
	$(DEV)/bin/python scripts/chromium.py

format: $(DEV)/.installed
	$(DEV)/bin/python -m ruff check --fix-only .
	$(DEV)/bin/python -m ruff format .

clean:
	rm -rf $(DEMO) $(DEV) $(LOWEST) .mypy_cache .pytest_cache .ruff_cache build dist

$(DEMO)/.installed: EXTRAS := pettingzoo
$(DEV)/.installed: EXTRAS := dev
$(DEMO)/.installed $(DEV)/.installed: pyproject.toml constraints.txt
	$(if $(PYTHON),,$(error epviz needs Python 3.11 or newer. Install it, or pass PYTHON=/path/to/it))
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --no-compile -c constraints.txt -e ".[$(EXTRAS)]"
	touch $@

$(LOWEST)/.installed: pyproject.toml constraints.txt scripts/lowest.py
	$(PYTHON_311) -m venv $(@D)
	$(@D)/bin/python scripts/lowest.py > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install -q --no-compile -c $(@D)/constraints.txt \
		-e ".[offline,pettingzoo]" hypothesis pytest pytest-xdist
	touch $@
