PYTHON ?= python3
TORCH ?= torch==2.13.0
# For the kernel tests where torch brings no Triton of its own, as its CPU builds do not.
TRITON ?= triton==3.6.0
BIN := .venv/bin
# Python compiles the few modules that it imports, in far less time than pip takes for all.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile
unexport PYTHONDONTWRITEBYTECODE
# The recipe reads MODEL from the environment, so that spaces and quotes in a path stay text.
export MODEL

.PHONY: demo test test-slow

demo: .venv/installed
	$(BIN)/python examples/demo.py $${MODEL:+"$$MODEL"}

# The ignored file is marked `slow` too, but collecting it would download transformers' source.
test: .venv/installed-test
	$(PYTEST) -m "not slow" --ignore tests/tuning/test_model_tester.py

test-slow: .venv/installed-test
	$(PYTEST) -m slow

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: setup.py | $(BIN)/pip
	$(INSTALL) '$(TORCH)'
	$(INSTALL) --editable '.[cpu]'
	touch $@

.venv/installed-test: .venv/installed
	$(BIN)/python -c 'import triton' 2>/dev/null || \
		$(INSTALL) "$(TRITON); sys_platform == 'linux'"
	$(INSTALL) --editable '.[test]'
	touch $@
