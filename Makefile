PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-spawn test-examples lint bench bench-gpu verify-gpu

demo: $(VENV)/.has-demo
	$(BIN)/loadtune demo

# The tests start many interpreters, which would each compile the source if none may save it.
test: $(VENV)/.has-test
	$(BIN)/python -m compileall -q loadtune simulation tests
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not examples and not slow and not alone"

test-slow: $(VENV)/.has-test
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

test-spawn: $(VENV)/.has-test
	$(BIN)/pytest -q -n 2 -m "not examples" --start-method spawn

test-examples: $(VENV)/.has-test
	$(BIN)/pytest -q -n 2 -m examples

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-test
	$(BIN)/python -m benchmarks $(ARGS)

# Its jobs read the demo's photographs.
bench-gpu: $(VENV)/.has-demo
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# A GPU machine often has its own build of torch, and no network. So its Python comes first.
verify-gpu:
	@if $(PYTHON) -c "import benchmarks.gpu, hypothesis, pytest_timeout, skimage" 2>/dev/null; then \
		$(PYTHON) -m benchmarks.verify $(ARGS); \
	else \
		$(MAKE) $(VENV)/.has-test && $(BIN)/python -m benchmarks.verify $(ARGS); \
	fi

$(VENV)/.has-loadtune: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.has-%: $(VENV)/.has-loadtune
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
