PYTHON ?= python3
# The release that the project is tested on. For a certain CUDA build, install it into .venv first.
TORCH ?= torch==2.13.0
BIN = .venv/bin
# A file stays on one worker, so that its tests share their servers and runs.
PARALLEL = --numprocesses=logical --maxprocesses=4 --dist=loadfile

.PHONY: quickstart test test-slow test-lowest lint

quickstart: .venv/installed
	$(BIN)/melrl fit --config quickstart

test: .venv/installed-dev
	$(BIN)/pytest $(PARALLEL) -m "not slow"

test-slow: .venv/installed-dev
	$(BIN)/pytest $(PARALLEL) -m slow

# The quick tests on the oldest versions that pyproject.toml allows, in an environment of their own.
# Their warnings are shown and are no errors, since later versions have fixed them.
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest $(PARALLEL) -W default -m "not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev,bench]"
	touch $@

.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	sed -nE 's/^    "([[:alnum:]_-]+)(\[.*\])?>=([0-9.]+).*",.*$$/\1==\3/p' pyproject.toml > .venv-lowest/bounds.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/bounds.txt --editable . hypothesis nbclient pytest pytest-xdist wandb
	touch $@
