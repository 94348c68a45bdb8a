# Every target does its own set-up, in .venv and .tools. `make help` lists them.

PYTHON ?= python3
# The tests mostly wait, so there are more workers than cores.
WORKERS ?= 6
BIN := .venv/bin
LOCKED := --quiet --constraint requirements/lock.txt
EXTRAS := postgres,mysql,redis,prometheus,docker,django,dashboard
SERVERS := etcd-server etcd-client zookeeper postgresql redis-server \
	mariadb-server-core mariadb-client-core
TEST_PACKAGES := $(SERVERS) pgbouncer libcurator-recipes-java default-jdk-headless openssl \
	libguava-java libnetty-java chromium git prometheus

NEWEST := etcd zookeeper postgresql mysql redis-server valkey-server
CONFORMANCE := tests/backends/test_conformance.py
TESTS_OF_etcd := tests/backends -k 'etcd and not etcd3'
TESTS_OF_zookeeper := $(CONFORMANCE) -k zookeeper
TESTS_OF_postgresql := $(CONFORMANCE) -k postgresql
TESTS_OF_mysql := $(CONFORMANCE) tests/backends/test_mysql.py tests/fences tests/queue -k mysql
TESTS_OF_redis-server := $(CONFORMANCE) tests/backends/test_redis.py -k redis
# Valkey comes with a program named redis-server.
TESTS_OF_valkey-server := $(TESTS_OF_redis-server)

# The tests that lean hardest on each library. kazoo is held to one release, which `make test` has.
LOWEST_TESTS := $(CONFORMANCE) tests/backends/test_etcd_security.py tests/cli/test_frame.py \
	tests/cli/test_metrics.py tests/commands/test_crontab.py tests/engine/test_due_times.py \
	tests/fences/test_fence_urls.py tests/fences/test_sql_steps.py tests/queue/test_queue.py \
	tests/containers tests/django/test_django_writes.py tests/django/test_django_steps.py \
	'tests/fences/test_sql_deployments.py::test_a_url_works_behind_pgbouncer[pg8000]' \
	tests/fences/test_sql_deployments.py::test_no_release_of_pg8000_takes_sslmode_disable_for_a_demand_for_tls \
	-k 'not zookeeper'

# Tests start hundreds of Python processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-install test-newest test-lowest test-alerts test-containers \
	test-django-frozen lint docs bench compare simulate drills service-drills lock packages

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 18

demo: .venv/.runtime ## Freeze a leader, with and without the fence; needs no server
	@$(BIN)/coordinator demo $(ARGS)

test: packages .venv/.dev .tools/etcd3/.done ## Run the tests, on real servers
	$(BIN)/pytest -n $(WORKERS) --dist worksteal $(ARGS)

test-install: .venv/.dev ## Run the demo from a built wheel and from a git URL
	scripts/check-install $(BIN)/python

test-newest: $(NEWEST:%=test-newest-%) ## Test on the newest servers; needs micromamba

test-newest-%: packages .venv/.dev .tools/newest/%/version
	@cat .tools/newest/$*/version
	PATH="$(CURDIR)/.tools/newest/$*/bin:$$PATH" $(BIN)/pytest -n $(WORKERS) $(TESTS_OF_$*) $(ARGS)

test-lowest: packages .tools/lowest/.done ## Test with the lowest versions of the libraries
	.tools/lowest/bin/pytest -n $(WORKERS) --dist worksteal $(LOWEST_TESTS) $(ARGS)

test-django-frozen: packages .venv/.dev ## Freeze the Django shop before each request, on MySQL too
	$(BIN)/pytest -n 2 tests/django/frozen_at_length.py $(ARGS)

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

docs: .venv/.docs ## Build the manual as a site in build/docs, and check its links
	$(BIN)/mkdocs build --strict

bench: packages .venv/.dev .tools/queue-peers/.done ## Measure beside the peers
	$(BIN)/python -m tests.benchmarks $(ARGS)

compare: .venv/.dev .tools/queue-peers/.done ## Run one billing job beside the peers, under faults
	@scripts/debian-packages zookeeper postgresql
	$(BIN)/python -m tests.comparison $(ARGS)

simulate: .venv/.dev ## Search for failing seeds, for hours
	$(BIN)/python -m tests.simulation $(ARGS)

drills: .venv/.dev ## Run every drill on every store, and rewrite the table in docs/drills.md
	@scripts/debian-packages $(SERVERS)
	$(BIN)/python scripts/drill_table.py $(ARGS)

service-drills: packages .venv/.dev ## Run every scenario on a user's own command
	$(BIN)/pytest -n 2 -m thorough tests/drills $(ARGS)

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

.venv/.docs: requirements/docs.txt .venv/.dev
	$(BIN)/pip install $(LOCKED) --requirement requirements/docs.txt
	@touch $@

# etcd3 needs a protobuf too old for the rest, so it has an environment of its own.
.tools/etcd3/.done: pyproject.toml requirements/etcd3.txt | $(BIN)/pip
	$(PYTHON) -m venv .tools/etcd3
	.tools/etcd3/bin/pip install --quiet --editable . --requirement requirements/etcd3.txt
	@touch $@

# The queue's peers pin libraries of their own.
.tools/queue-peers/.done: pyproject.toml requirements/queue-peers.txt | $(BIN)/pip
	$(PYTHON) -m venv .tools/queue-peers
	.tools/queue-peers/bin/pip install --quiet --editable . --requirement requirements/queue-peers.txt
	@touch $@

.tools/lowest/.done: pyproject.toml scripts/lowest_versions.py .venv/.dev
	$(PYTHON) -m venv --clear .tools/lowest
	$(BIN)/python scripts/lowest_versions.py $(EXTRAS) >.tools/lowest/pins.txt
	grep -E '^(pytest|hypothesis|asyncpg|psycopg2)' requirements/lock.txt >.tools/lowest/tools.txt
	echo pg8000==1.29.8 >>.tools/lowest/tools.txt
	.tools/lowest/bin/pip install --quiet --no-compile --constraint .tools/lowest/pins.txt \
		--editable '.[$(EXTRAS)]' --requirement .tools/lowest/tools.txt
	@touch $@

# Remove .tools/newest to fetch them again.
.PRECIOUS: .tools/newest/%/version
.tools/newest/%/version:
	scripts/newest-server $* "$(CURDIR)/$(@D)"
