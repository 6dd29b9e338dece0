PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The tests are shuffled, and pytest prints the seed. `make test SEED=7` repeats an order.
PYTEST := $(BIN)/pytest --random-order-bucket=global $(if $(SEED),--random-order-seed=$(SEED))

.PHONY: install demo test test-slow lint bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) --editable ".[$*]"
	touch $@

# `make demo DEMO=--no-ui` stops after the run.
demo: .venv/installed-view
	$(BIN)/pointworld-assets demo $(DEMO)

test: .venv/installed-dev
	$(PYTEST) -n 2 --dist worksteal -m "not slow"

# A real S3 server, for the tests and the benchmark of buckets.
.venv/seaweedfs: | .venv/installed
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge seaweedfs

# What tests/test_installed.py installs from, so that no test needs a network.
.venv/wheels: .venv/installed
	$(BIN)/python -m pip wheel --quiet --constraint constraints.txt --wheel-dir $@ . setuptools
	rm $@/pointworld_assets-*.whl

# The training environment that the light install must fit into, and the wheels for it.
.venv/python310: loader/pyproject.toml | .venv/installed
	rm -rf $@
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge python=3.10 pip
	$@/bin/python -m pip wheel --quiet --wheel-dir $@/wheels "./loader[s3]" numpy==1.26.4 setuptools
	rm $@/wheels/pointworld_assets*.whl

# Also needs Chromium, Postgres, Redis, zstd, micromamba and torch: .ci/run shows how to install them.
test-slow: .venv/installed-dev .venv/installed-cluster .venv/wheels .venv/python310 .venv/seaweedfs
	$(PYTEST) -n 2 --maxschedchunk 1 -m slow

lint: .venv/installed-dev .venv/installed-cluster
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs zstd, aria2, 25 GB of disk and an idle machine. `make bench BENCH=loader` runs one.
BENCH ?= chain network quotas commands loader model_inputs bucket snapshots handing_on scale real_shape
bench: .venv/installed-bench .venv/installed-dev .venv/seaweedfs
	for name in $(BENCH); do $(BIN)/python -m benchmarks.$$name || exit 1; done
