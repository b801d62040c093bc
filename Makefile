PYTHON ?= python3
TORCH ?= torch==2.13.0
# For the kernel tests where torch brings no Triton of its own, as its CPU builds do not.
TRITON ?= triton==3.6.0
BIN := .venv/bin
# Python compiles the few modules that it imports, in far less time than pip takes for all.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# The recipe reads MODEL from the environment, so that spaces and quotes in a path stay text.
export MODEL

.PHONY: demo test

demo: .venv/installed
	$(BIN)/python examples/demo.py $${MODEL:+"$$MODEL"}

test: .venv/installed-test
	$(BIN)/python -m pytest -n 2 --dist loadfile

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: setup.py | $(BIN)/pip
	$(INSTALL) '$(TORCH)'
	$(INSTALL) --editable .
	touch $@

.venv/installed-test: .venv/installed
	$(BIN)/python -c 'import triton' 2>/dev/null || \
		$(INSTALL) "$(TRITON); sys_platform == 'linux'"
	$(INSTALL) --editable '.[test]'
	touch $@
