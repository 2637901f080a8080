PYTHON ?= python3
VENV ?= .venv
# To test against one release: make test VENV=.venv-2.11 TORCH=torch==2.11.0
TORCH ?= torch
TESTS ?=
RESULTS ?= gpu-check.json

BIN := $(VENV)/bin
# torch imports several times slower without its bytecode cache.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint benchmark gpu-check install

demo: install
	$(BIN)/fxpasses demo

test: install
	$(BIN)/python -m pytest -n 2 $(TESTS)

# mypy cannot follow the default editable install of the three source folders, so it reads a built copy.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lib build/lint
	$(BIN)/python -m pip install -q --no-deps --target build/lint .
	cd build/lint && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml -p fxpasses

benchmark: install
	$(BIN)/python -m benchmarks

# Uses the machine's own torch and pytest, and no network.
gpu-check:
	rm -rf build/lib build/site
	$(PYTHON) -m pip install -q --no-deps --no-index --no-build-isolation --target build/site .
	PYTHONPATH="$(CURDIR)/build/site" $(PYTHON) -m benchmarks.gpu_check "$(RESULTS)"

# The stamp names this checkout, so that a venv shared with another one is pointed here again.
install:
	@test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@stamp="$(CURDIR) $(TORCH) $$(cksum < pyproject.toml)"; \
	if [ "$$(cat $(VENV)/installed 2>/dev/null)" != "$$stamp" ]; then \
		echo "Installing into $(VENV). The first time, torch and its CUDA libraries take about 6 GB."; \
		$(BIN)/python -m pip install -q --no-compile "$(TORCH)" -e ".[test,lint]" && echo "$$stamp" > $(VENV)/installed; \
	fi
