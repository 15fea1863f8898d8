# Each target makes the environment that it needs. Only Python 3.11+ and make must be there.
PYTHON ?= python3
# megatron-core needs Python 3.12. uv finds or fetches one, but cannot see into pyenv.
PYTHON_312 ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.12*/bin/python) 3.12)

UV := .venv/bin/uv
PROTOC := $(UV) tool run --quiet --python .venv/bin/python --from grpcio-tools==1.71.2 \
	--with mypy-protobuf==3.6.0 python -m grpc_tools.protoc -I protos
stubs = $(PROTOC) --python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) \
	--mypy_grpc_out=quiet:$(1) protos/paceline/v1/*.proto
# The tests themselves stay on loopback, so the one real model is fetched before them.
FETCH_MODEL := hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct \
	--include "*.json" --include "*.safetensors" --include "*.txt" --exclude "*/*"

# .ci/need installs programs, some of them into .tools/.
export PATH := $(PATH):$(CURDIR)/.tools/bin
export UV_SYSTEM_CERTS ?= 1
# With this set, every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart install install-all test test-all test-chaos test-presets test-benchmarks \
	test-partition test-slurm test-compose test-install test-verifiers test-vllm35 lint docs protos

# A used run folder is refused, so a second quick start gets a new one.
quickstart: install
	.venv/bin/paceline train examples/quickstart.yaml \
		$(if $(wildcard runs/quickstart),run.dir=runs/quickstart-$(shell date +%Y%m%d-%H%M%S))

install: .venv/installed
install-all: .venv-all/installed

test: install
	.venv/bin/pytest -m "not slow and not gpu" --numprocesses 2 --dist loadfile

# A program that cannot be installed stops only the tests that use it.
test-all: install-all
	-.ci/need shellcheck grpcurl
	-.ci/need bwrap chromium
	.venv-all/bin/$(FETCH_MODEL)
	.venv-all/bin/pytest

test-chaos: install
	CHAOS_FAULTS=120 .venv/bin/pytest -s tests/e2e/test_chaos.py

test-presets: install
	PRESET_SEEDS=3 .venv/bin/pytest -s -m presets

test-benchmarks: install-all
	.venv-all/bin/$(FETCH_MODEL)
	.venv-all/bin/pytest -m benchmarks

# These need root. Each makes a network of its own, and leaves this machine's alone.
test-partition: install
	.ci/need ip nft
	.venv/bin/pytest tests/e2e/partition.py

test-slurm: install-all
	.ci/need ip sbatch slurmctld slurmd
	.venv-all/bin/pytest tests/deploy/sbatch.py

test-compose: install
	.ci/need ip dockerd docker-compose debootstrap
	.venv/bin/pytest tests/deploy/compose.py

test-install: install
	.ci/need git
	.venv/bin/$(FETCH_MODEL)
	.venv/bin/pytest tests/deploy/installed.py

# verifiers has an environment of its own, as its pins clash with ours.
test-verifiers: install
	$(UV) venv --quiet --allow-existing --python $(PYTHON_312) .venv-verifiers
	$(UV) pip install --quiet --python .venv-verifiers/bin/python verifiers==0.4.0 uv
	VERIFIERS_PYTHON=$(CURDIR)/.venv-verifiers/bin/python .venv/bin/pytest tests/e2e/verifiers_example.py

# vLLM 0.35 has no pipeline parallelism as Paceline runs it, and on a CPU reports no experts.
test-vllm35: .venv-vllm35/installed
	.venv-vllm35/bin/pytest -m vllm35

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.ci/need buf shellcheck
	buf lint protos
	shellcheck .ci/run .ci/need $(wildcard deploy/*.sh)
	rm -rf build/stubs && mkdir -p build/stubs && $(call stubs,build/stubs)
	diff -r -x __init__.py -x __pycache__ build/stubs/paceline/v1 paceline/v1 \
		|| { echo "The stubs are stale: run 'make protos'."; exit 1; }

docs: install
	.venv/bin/python -m paceline.config.reference > docs/config.md
	.venv/bin/python -m paceline.models.reference docs/models.md

# The generator is old on purpose: generated code refuses runtimes older than its generator.
protos: $(UV)
	$(call stubs,.)

$(UV):
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet uv

.venv/installed: pyproject.toml | $(UV)
	$(UV) pip install --quiet --python .venv/bin/python --editable ".[dev]"
	touch $@

.venv-all/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON_312) .venv-all
	$(UV) pip install --quiet --python .venv-all/bin/python --editable ".[dev,vllm,megatron,bench,reasoning-gym,openenv]"
	touch $@

.venv-vllm35/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON_312) .venv-vllm35
	$(UV) pip install --quiet --python .venv-vllm35/bin/python --editable ".[dev,vllm35]"
	touch $@
