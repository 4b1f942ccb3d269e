PYTHON ?= python$(file < .python-version)
BIN := .venv/bin
BENCHMARKS ?= training frozen_trunk protection prediction rounds
# Some peers probe other addresses, so all run where there is only loopback.
OFFLINE := unshare --net --map-root-user sh -c 'ip link set lo up && exec "$$@"' sh

.PHONY: install demo test lint bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/oncofed simulate

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The peers get an environment of their own, which the tests never see.
.venv-bench/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[bench]"
	touch $@

bench: .venv-bench/installed
	@status=0; for name in $(BENCHMARKS); do \
		$(OFFLINE) .venv-bench/bin/python benchmarks/$$name.py || status=1; \
	done; exit $$status
