# ARGS goes to the command of a target, as in: make run ARGS="--model Qwen/Qwen3-8B --workers 4"
PYTHON ?= python3
VERSION =
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: help run demo cluster test test-vllm try-vllm test-install test-cluster lint bench fuzz release-snapshot

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{printf "make %-17s %s\n", $$1, $$2}'

run: .venv/installed ## a router and two real vLLM workers, on 127.0.0.1:8000
	exec $(BIN)/warmroute up $(ARGS)

demo: .venv/installed ## a simulated fleet with agent traffic, to watch on /status and to report on
	exec $(BIN)/warmroute up --engine sim --workers 4 --traffic --capture demo.jsonl $(ARGS)

cluster: ## the multi-GPU cluster of deploy/, with Docker Compose
	deploy/up.sh $(ARGS)

# -rs ends the run with each skipped test and what it lacked, such as Redis, Prometheus, Chromium or Compose.
test: .venv/installed-dev ## the tests that need no real vLLM
	$(BIN)/pytest -q -rfEs --numprocesses auto --maxprocesses 8 --dist loadfile $(ARGS)

test-vllm: .venv/installed-dev ## the tests on real vLLM, which they install if need be
	$(BIN)/pytest -v -rfEs -m vllm --timeout 1800 $(ARGS)

try-vllm: .venv/installed-dev ## the worker's contract on any release of vLLM, with no GPU: VERSION=0.35.0
	WARMROUTE_TEST_VLLM_VERSION=$(VERSION) $(BIN)/pytest -v -rfEs -m newest_vllm --timeout 1800 $(ARGS)

test-install: .venv/installed-dev ## installs the checkout, a wheel and a git URL, and runs each
	$(BIN)/pytest -v -rfEs -m install --timeout 900 $(ARGS)

test-cluster: .venv/installed-dev ## deploy/up.sh under traffic, as root on a Docker engine of its own
	$(BIN)/pytest -v -rfEs -m 'cluster and not slow' --timeout 1800 $(ARGS)

lint: .venv/installed-dev ## style, types and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev ## the router's own cost beside smg and vllm-router, which it installs
	$(BIN)/python -m tests.benchmarks.overhead $(ARGS)

fuzz: .venv/installed-dev ## feeds the parsers that we wrote damaged input, 30 s each
	$(BIN)/python -m tests.fuzz.run $(ARGS)

release-snapshot: .venv/installed-dev ## records a commit's interface and stored data: ARGS=COMMIT
	$(BIN)/python -m tests.promises.snapshot $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "warmroute needs Python 3.11 or later; name one, as in: make run PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing warmroute into .venv"
	@$(PIP) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing warmroute and its test tools into .venv"
	@$(PIP) --editable '.[dev]'
	@touch $@ .venv/installed
