UV := .tools/uv
RUN := $(UV) run --no-sync

.PHONY: help uv install demo test lint format bench pins

help:  ## List the targets
	@grep -E '^[a-z0-9-]+:.*##' Makefile | sed -E 's/:.*## /\t/' | expand -t 18

uv:
	@tools/bootstrap.sh

install: uv  ## Install uv if it is missing, then all seven packages into .venv
	$(UV) sync

demo: install  ## Train SmolLM2-135M-Instruct with PPO, replacing runs/demo
	$(RUN) rl-megatron train examples/demo.toml --overwrite

test: install  ## Run the tests; ARGS="packages/rl-cp -x" narrows them
	$(RUN) pytest $(ARGS)

lint: install  ## ruff, mypy and the import rule
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) lint-imports

format: install  ## Let ruff fix what it can
	$(RUN) ruff check --fix
	$(RUN) ruff format

bench: install  ## Run every benchmark, one after the other
	@for script in packages/*/benchmarks/bench_*.py; do \
		echo "== $$script"; $(RUN) python $$script || exit; \
	done

pins: install  ## Move every version pin, and the exclude-newer date, up to yesterday
	$(RUN) python tools/pins.py $(UV) $(DATE)
	$(UV) sync
