PYTHON ?= python3
BIN := .venv/bin
GPU_TESTS := tests/devices tests/state

# More workers than cores, because many tests wait for a timeout. WORKERS=0 runs them in one process.
WORKERS ?= 4
TEST_PYTHON = $(BIN)/python
# One thread each, as the workers fill the cores. Bytecode is kept for the many processes they start.
PYTEST = OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(TEST_PYTHON) -m pytest -n $(WORKERS) --dist worksteal

.PHONY: demo test test-simulated test-slow test-all test-versions gpu lint bench minio azurite

demo: .venv/core
	$(BIN)/python examples/demo.py

test: .venv/dev
	$(PYTEST) -m "not slow" $(ARGS)

test-simulated: .venv/all
ifeq ($(CI)$(shell command -v g++),)
	@echo "Skipped: the simulated GPU needs g++."
else
	TEST_GPU=simulated $(PYTEST) -m "not slow" $(GPU_TESTS) $(ARGS)
endif

test-all: test test-simulated test-slow

# Fewer workers, because most of these tests start busy processes of their own.
test-slow: WORKERS = 3
test-slow: .venv/all
	$(PYTEST) -m slow $(SLOW) $(ARGS)

# Not in CI, because its two environments take 15 GB. QUICK and SLOW name a part of the tests.
test-versions: test-oldest test-newest

VERSIONS ?= .venv/versions
EXTRAS := s3,gcs,azure,ray,lightning,huggingface,peft
TOOLS := $(shell grep -hE '^[a-z][][a-z-]*$$' requirements-dev.txt) boto3 gcp-storage-emulator \
    hydra-core optuna pydantic pytest-rerunfailures
UV = .venv/uv/bin/uv

.PHONY: test-oldest test-newest
test-oldest: VERSION_PYTHON = 3.10
test-oldest: RESOLUTION = lowest-direct
test-newest: VERSION_PYTHON = $(PYTHON)
test-newest: RESOLUTION = highest
test-newest: TOOLS += datasets trl
test-oldest test-newest: TEST_PYTHON = $(VERSIONS)/$@/bin/python
test-oldest test-newest: | $(UV)
	$(UV) venv --quiet --clear --python $(VERSION_PYTHON) $(VERSIONS)/$@
	$(UV) pip compile --python $(TEST_PYTHON) --no-deps --no-annotate --no-header pyproject.toml \
	    --extra $(EXTRAS) --resolution $(RESOLUTION) --output-file $(VERSIONS)/$@/versions.txt
	$(UV) pip install --quiet --python $(TEST_PYTHON) -r $(VERSIONS)/$@/versions.txt \
	    -e '.[$(EXTRAS)]' $(TOOLS:%='%')
	$(PYTEST) -m "not slow" $(QUICK) $(ARGS)
	$(PYTEST) -m slow $(or $(SLOW),tests/launch) $(ARGS)

.venv/uv/bin/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target .venv/uv uv

# With the Python that is there, and its own torch. Nothing is installed.
gpu: TEST_PYTHON = $(PYTHON)
gpu: WORKERS = $(shell $(PYTHON) -m harness.gpu)
gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'this torch finds no GPU'"
	TEST_GPU=real $(PYTEST) -m "not slow" $(GPU_TESTS) $(ARGS)
	$(PYTHON) -m benchmarks --only cuda

lint: .venv/all
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/all
	$(BIN)/python -m pip install --quiet torchsnapshot torch_checkpointing
	$(BIN)/python -m benchmarks $(ARGS)

# The tests use a MinIO from here or from the PATH, and moto's server if there is none.
minio: .tools/bin/minio

.tools/bin/minio:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools --channel conda-forge minio-server

# Without it the tests on Azure are skipped. The GCS emulator comes with requirements-all.txt.
# MinIO comes first, because micromamba refuses to make its environment in a folder that exists.
azurite: .tools/azurite/node_modules/.bin/azurite-blob

.tools/azurite/node_modules/.bin/azurite-blob: | .tools/bin/minio
	command -v npm >/dev/null || \
	    micromamba create --yes --quiet --prefix $(CURDIR)/.tools/node --channel conda-forge nodejs
	PATH="$(CURDIR)/.tools/node/bin:$$PATH" npm install --no-audit --no-fund --ignore-scripts \
	    --loglevel error --prefix .tools/azurite azurite@3.35.0

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install $$(grep '^torch==' requirements-dev.txt) psutil -e .
	touch $@

.venv/dev: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@ .venv/core

.venv/all: requirements-all.txt .venv/dev
	$(BIN)/python -m pip install -r requirements-all.txt
	@# Apart from the rest, because this torchvision breaks other imports beside a CPU build of torch.
	$(BIN)/python -m pip install --no-deps --upgrade --target .venv/vision timm torchvision==0.28.0
	@# Apart too, because transformers, Accelerate and Lightning change once they find DeepSpeed.
	DS_ACCELERATOR=cpu $(BIN)/python -m pip install --no-deps --upgrade --target .venv/other_tools \
	    deepspeed==0.20.4 einops hjson ninja py-cpuinfo torch_checkpointing==0.1.1
	touch $@
