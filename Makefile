# Without cached bytecode, every rank that starts compiles our sources again.
unexport PYTHONDONTWRITEBYTECODE

UV := .tools/uv
RUN := $(UV) run --no-sync
# For the scripts that need only the standard library, and so no .venv.
SCRIPT := $(UV) run --no-project --python '>=3.11' python

# What the publishing action in release.yml uploads with. Move the two together.
TWINE := $(UV) tool run --quiet --no-config --from twine==7.0.0 --with packaging==26.2 twine

PYTHON := 3.11
VERSIONS := newest
CHECK = $(SCRIPT) tools/check_install.py --python $(PYTHON) --versions $(VERSIONS) \
	$(if $(KEEP),--keep $(KEEP))

.PHONY: help uv install demo proof test test-slow test-verifiers test-cuda lint lint-workflows format api runtime bench \
	bench-trl gpu-report gpu-kit build check-wheels check-pip check-git check-py312 release pins

help:  ## List the targets
	@grep -E '^[a-z0-9-]+:.*##' Makefile | sed -E 's/:.*## /\t/' | expand -t 18

uv:
	@tools/bootstrap.sh

install: uv  ## Install uv if it is missing, then all packages into .venv
	$(UV) sync

demo: uv  ## Train SmolLM2-135M-Instruct with PPO, replacing runs/demo
	$(UV) sync --no-dev --inexact
	$(RUN) rl-megatron train examples/demo.toml --overwrite
	$(RUN) rl-megatron report runs/demo --out runs/demo/report.html

proof: uv  ## Show that a run which loses a rank ends with the bits of an unbroken one
	$(UV) sync --no-dev --group proof --inexact
	$(RUN) python tools/proof.py

test: install  ## Run the tests; ARGS="packages/rl-cp -x" narrows them
	$(RUN) pytest -m "not slow" -n 2 --dist loadfile $(ARGS)

test-slow: install  ## Run the other tests: wide matrices, real models and real servers
	RL_CLIENTS_TEST_SERVE=$(CURDIR)/tools/servers/serve PATH=$(CURDIR)/.tools:$$PATH \
		$(RUN) pytest -m slow $(ARGS)

test-verifiers: uv  ## Test the adapter for verifiers, which needs an environment of its own
	$(UV) run --no-config --no-project --isolated --with './packages/rl-envs[verifiers]' --with pytest \
		pytest packages/rl-envs/tests/test_envs_verifiers.py

test-cuda: install  ## Run the tests that use GPUs; it fails if there is none
	@$(RUN) python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU')"
	$(RUN) pytest -m cuda --ignore packages/rl-megatron $(ARGS)
	$(RUN) pytest packages/rl-megatron $(ARGS)

lint: install lint-workflows  ## ruff, mypy, the import rule and actionlint
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) lint-imports

lint-workflows:
	@if command -v actionlint >/dev/null; then echo actionlint; actionlint; \
	else echo "SKIPPED: the workflows' check, as actionlint is not on PATH"; fi

format: install  ## Let ruff fix what it can
	$(RUN) ruff check --fix
	$(RUN) ruff format

api: install  ## Rewrite tests/public_api.txt after a deliberate change
	$(RUN) python tools/public_api.py tests/public_api.txt

runtime: uv  ## Copy kernel_runtime/ into the packages that use it, after an edit there
	$(SCRIPT) tools/copy_runtime.py

bench: install  ## Run every benchmark, one after the other
	@for script in packages/*/benchmarks/bench_*.py; do \
		echo "== $$script"; tools/full-mkl $(RUN) python $$script || exit; \
	done

bench-trl: install  ## Time an update and a whole step beside TRL
	tools/full-mkl $(RUN) python packages/rl-megatron/benchmarks/bench_trl.py $(ARGS)

gpu-report: install  ## On one GPU: the cuda tests, train, verify and benchmarks, into gpu-report.md
	$(RUN) python tools/gpu_report.py $(ARGS)

gpu-kit: build  ## Write dist/gpu-kit, which makes that report on a host with no network
	$(SCRIPT) tools/gpu_kit.py $(UV) dist/gpu-kit $(ARGS)

build: uv  ## Build every wheel and source archive into dist/
	rm -rf dist
	$(UV) build --quiet --all-packages --no-sources

check-wheels: build  ## Test each wheel alone; takes PACKAGES, PYTHON, VERSIONS=lowest|newest, ARGS
	$(CHECK) wheel --pytest="$(ARGS)" --packages $(PACKAGES)

check-pip: build  ## Install rl-megatron from the wheels with pip, and run it
	$(CHECK) pip

check-git: uv  ## Install rl-megatron from the last commit with uv, and run it
	$(CHECK) git

check-py312: PYTHON := 3.12
check-py312: VERSIONS := lowest
check-py312: uv  ## check-git on Python 3.12 at the lower bounds; skipped without that Python
	$(CHECK) git --optional

release: uv  ## Check TAG, such as rl-cp-v0.1.0, and build that package alone into dist/
	rm -rf dist
	package=$$($(SCRIPT) tools/release.py "$$TAG") && $(UV) build --no-sources --package "$$package"
	$(TWINE) check --strict dist/*

pins: uv  ## Move every version pin, and the exclude-newer date, up to yesterday or DATE
	$(SCRIPT) tools/pins.py $(UV) $(DATE)
	$(UV) sync
