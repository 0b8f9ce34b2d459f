MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FLASHINFER := build/flashinfer
KUBERNETES := build/kubernetes
OLD_TORCH := build/torch-2.11
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt
# pip would do this on one core. Some packages hold files for other versions of Python, which pip skips too.
# Nothing imports the packages' own tests, or the files from which transformers generates its models.
BYTE_COMPILE := $(BIN)/python -W ignore -m compileall -qq -j0 -x 'site-packages/.*/(tests/|modular_)' $(VENV)/lib || true
# The tests of one file share servers and models, so a file stays in one process.
PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder
# A whole run that passes records its inputs, so that CI can leave the target out until they change.
RECORD = $(if $(ARGS),,.ci/inputs record $@)
# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve soak lint flashinfer-check old-torch-check gpu-check
.PHONY: test test-slow test-browser test-ci test-cpu-builds test-gpu-builds test-ray test-kubernetes

serve: $(VENV)/.serve
	exec $(BIN)/ninelives serve $(MODEL) $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) -m "not (slow or browser or cpu_build or gpu_build or ray or kubernetes)" $(ARGS)

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow $(ARGS)

# The quick, the slow and the browser's tests in one run, in which they share imports and servers.
test-ci: $(VENV)/.dev
	$(PYTEST) -m "not (cpu_build or gpu_build or ray or kubernetes)" $(ARGS)

# These are a few long tests that share nothing, so each goes to whichever process is free.
test-cpu-builds test-gpu-builds: test-%-builds: $(VENV)/.dev
	$(RECORD) $(PYTEST) --dist worksteal -m $*_build $(ARGS)

test-ray: $(VENV)/.dev
	$(RECORD) $(BIN)/pytest -q -m ray $(ARGS)

# Three runs of 20 minutes; `make -j3 soak` runs them side by side.
SOAK = $(BIN)/ninelives chaos live --duration 1200 --step-timeout 15 --report build/$@.html --logs build/$@-logs
TINY_HYBRID = build/soak/model --slots 6 --speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'
.PHONY: soak-models soak-everything soak-hybrid soak-replicas
soak: soak-everything soak-hybrid soak-replicas

soak-models: $(VENV)/.dev
	$(BIN)/python -m tests.support.soak build/soak

# Its 16 worker processes take about 25 s to get over each fault on two cores, so it expects fewer faults.
soak-everything: soak-models
	$(SOAK) $(TINY_HYBRID) --servers 2 --data-parallel-size 2 --tensor-parallel-size 2 --clients 6 \
		--media video --reasoning --tenants 3 --hostile --budget 32 --admin --new-weights build/soak/trained \
		--adapters build/soak/adapter-* --serve-args '--kv-cache-dtype fp8' --faults-per-minute 1.5 $(ARGS)

soak-hybrid: soak-models
	$(SOAK) $(TINY_HYBRID) --tensor-parallel-size 2 $(ARGS)

soak-replicas: $(VENV)/.dev
	mkdir -p build
	$(SOAK) HuggingFaceTB/SmolLM2-135M-Instruct --data-parallel-size 2 --pages 32 \
		--speculative-config '{"method": "ngram", "num_speculative_tokens": 3}' $(ARGS)

# It needs chromium on PATH.
test-browser: $(VENV)/.dev
	$(BIN)/pytest -q -m browser tests/browser $(ARGS)

test-kubernetes: $(VENV)/.dev $(KUBERNETES)/.installed
	PATH="$(abspath $(KUBERNETES))/bin:$$PATH" $(RECORD) $(BIN)/pytest -q -m kubernetes tests/manual $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# FlashInfer without its CUDA dependencies, so that its signatures can be checked anywhere.
flashinfer-check: $(VENV)/.dev $(FLASHINFER)/.installed
	PYTHONPATH=$(FLASHINFER) NINELIVES_REQUIRE_FLASHINFER=1 $(BIN)/pytest -q tests/kernels/test_flashinfer.py $(ARGS)

# The oldest torch that is supported, with its Triton. PyPI has it only for CUDA, which takes 5 GB.
# That Triton's interpreter needs an older numpy.
old-torch-check: $(VENV)/.dev $(OLD_TORCH)/.installed
	PYTHONPATH=$(abspath $(OLD_TORCH)) $(BIN)/pytest -q tests/kernels/triton/test_candidates.py \
		tests/kernels/triton/test_compiling.py -k 'not fits or 90' $(ARGS)

# It installs nothing: it runs in .venv if that exists, and else in $(PYTHON).
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check $(ARGS)

$(FLASHINFER)/.installed: | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check --no-deps --no-compile --upgrade --target $(FLASHINFER) \
		flashinfer-python==0.7.8 apache-tvm-ffi==0.1.16 nvidia-ml-py==13.620.70
	touch $@

$(OLD_TORCH)/.installed: | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check --no-compile --upgrade --target $(OLD_TORCH) \
		torch==2.11.0 'numpy<2.4'
	touch $@

$(KUBERNETES)/.installed:
	micromamba create -q -y -p $(abspath $(KUBERNETES)) -c conda-forge \
		kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16
	touch $@

# pip comes last into an environment, so one that was left half made is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("ninelives needs Python 3.11 or newer; name one, as in make PYTHON=python3.12.")'
	@$(PYTHON) -c 'import ensurepip, venv' 2>/dev/null || { echo "$(PYTHON) cannot make a virtual environment; on Debian or Ubuntu, install python3-venv." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.serve: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --no-compile -e '.[dev]'
	$(BYTE_COMPILE)
	touch $@ $(VENV)/.serve
