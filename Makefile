PYTHON ?= python3
TORCH ?= torch==2.13.0
# For the kernel tests where torch brings no Triton of its own, as its CPU builds do not.
TRITON ?= triton==3.6.0
BIN := .venv/bin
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
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-test: .venv/installed
	$(BIN)/python -c 'import triton' 2>/dev/null || \
		$(BIN)/python -m pip install --quiet "$(TRITON); sys_platform == 'linux'"
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@
