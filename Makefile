PYTHON ?= python3
BIN := .venv/bin
LEGACY := .venv-legacy/bin
INSTALL := -m pip install --quiet
PINNED := $(INSTALL) --constraint requirements/constraints.txt

.PHONY: demo test lint test-main test-legacy test-windows test-arm benchmarks

demo:  ## Train the racer on a generated circuit, and film a lap
	@$(PYTHON) run.py demo

test: lint test-main test-legacy

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-main: .venv/tools
	$(BIN)/python -m pytest -q --numprocesses 3 --dist loadfile

test-legacy: .venv-legacy/ready  ## Old gym, gym3, and the lowest versions that the package allows
	$(LEGACY)/python -m pytest -q -m legacy

test-windows:  ## Windows' Python under Wine; see docs/platforms.md
	.ci/wine-python -m pytest -q @tests/portable.txt

test-arm:  ## Python for aarch64 under QEMU
	.ci/arm-python -m pytest -q @tests/arm.txt

benchmarks: .venv/tools  ## Add the peers that the tests do without; see docs/benchmarks.md
	$(BIN)/python $(PINNED) popgym==1.0.7 rsl-rl-lib==6.1.0 sbx-rl==0.28.0 vizdoom==1.3.3 vmas==1.5.2

.venv/base: pyproject.toml requirements/constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PINNED) --editable .
	touch $@

.venv/tools: .venv/base requirements/test.txt requirements/zoo.txt
	$(BIN)/python $(PINNED) --editable ".[atari,envpool,minari,onnx,pettingzoo,play,ray,rpc,sb3,search,wandb]" --requirement requirements/test.txt
	$(BIN)/python $(INSTALL) --no-deps --requirement requirements/zoo.txt
	touch $@

.venv-legacy/ready: pyproject.toml requirements/legacy.txt
	$(PYTHON) -m venv .venv-legacy
	$(LEGACY)/python $(INSTALL) --requirement requirements/legacy.txt --editable .
	touch $@
