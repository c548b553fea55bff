PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint install

# More settings go in ARGS: make demo ARGS=seed=1
demo: .venv/.installed
	$(BIN)/swiftrl train recipe=papo_smolvlm $(ARGS)

install: .venv/.installed

test: .venv/.installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow" $(ARGS)

test-all: .venv/.installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "swiftrl needs Python 3.11 or newer: make PYTHON=python3.11")'
	@if command -v uv >/dev/null; then uv venv --seed --python $(PYTHON) .venv; else $(PYTHON) -m venv .venv; fi

# uv is several times faster than pip, which is the fallback where uv cannot be had.
define install
	@echo "Installing into .venv; the first time, this downloads several GB."
	@PATH="$(CURDIR)/$(BIN):$$PATH"; \
	if command -v uv >/dev/null || $(BIN)/python -m pip install -q uv; \
	then uv pip install -q --python $(BIN)/python --compile-bytecode -c constraints.txt -e '$(1)'; \
	else $(BIN)/python -m pip install -c constraints.txt -e '$(1)'; fi
	@touch $@
endef

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(call install,.)

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(call install,.[dev])
