# Every target does its own set-up, in .venv and .tools. `make help` lists them.

PYTHON ?= python3
# The tests mostly wait, so there are more workers than cores.
WORKERS ?= 6
BIN := .venv/bin
LOCKED := --quiet --constraint requirements/lock.txt
EXTRAS := postgres,redis,prometheus,docker
SERVERS := etcd-server etcd-client zookeeper postgresql redis-server
TEST_PACKAGES := $(SERVERS) pgbouncer libcurator-recipes-java default-jdk-headless openssl \
	libguava-java libnetty-java chromium git

# Tests start hundreds of Python processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-install test-other-etcd test-alerts test-containers \
	lint bench simulate drills lock packages

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 18

demo: .venv/.runtime ## Freeze a leader, with and without the fence; needs no server
	@$(BIN)/coordinator demo $(ARGS)

test: packages .venv/.dev .tools/etcd3/.done ## Run the tests, on real servers
	$(BIN)/pytest -n $(WORKERS) --dist worksteal $(ARGS)

test-install: .venv/.dev ## Run the demo from a built wheel and from a git URL
	scripts/check-install $(BIN)/python

test-other-etcd: packages .venv/.dev .tools/etcd/bin/etcd ## Test on conda-forge's etcd; needs micromamba
	PATH="$(CURDIR)/.tools/etcd/bin:$$PATH" $(BIN)/pytest -n $(WORKERS) tests/backends \
		-k 'etcd and not etcd3' $(ARGS)

test-alerts: ## Test the alert rules with Prometheus's own tool
	@command -v promtool >/dev/null || scripts/debian-packages prometheus
	promtool test rules deploy/alerts.test.yml

test-containers: .venv/.dev ## Run the compose files and drill --docker; needs root
	compose/test $(ARGS)

lint: .venv/.dev ## Check format, style, types and layers
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

bench: packages .venv/.dev ## Measure beside the peers
	$(BIN)/python -m tests.benchmarks $(ARGS)

simulate: .venv/.dev ## Search for failing seeds, for hours
	$(BIN)/python -m tests.simulation $(ARGS)

drills: .venv/.dev ## Run every drill on every store, and rewrite the table in docs/drills.md
	@scripts/debian-packages $(SERVERS)
	$(BIN)/python scripts/drill_table.py $(ARGS)

lock: ## Move the development versions to the newest
	scripts/lock $(PYTHON) '.[$(EXTRAS)]'

packages:
	@scripts/debian-packages $(TEST_PACKAGES)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Python 3.11 or later is needed: name one, as in make PYTHON=python3.11")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/debian-packages python3-venv
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml requirements/lock.txt | $(BIN)/pip
	$(BIN)/pip install $(LOCKED) --editable .
	@touch $@

.venv/.dev: pyproject.toml requirements/lock.txt requirements/dev.txt | $(BIN)/pip
	$(BIN)/pip install $(LOCKED) --editable '.[$(EXTRAS)]' --requirement requirements/dev.txt
	@touch $@ .venv/.runtime

# etcd3 needs a protobuf too old for the rest, so it has an environment of its own.
.tools/etcd3/.done: pyproject.toml requirements/etcd3.txt | $(BIN)/pip
	$(PYTHON) -m venv .tools/etcd3
	.tools/etcd3/bin/pip install --quiet --editable . --requirement requirements/etcd3.txt
	@touch $@

.tools/etcd/bin/etcd:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/etcd --channel conda-forge etcd
