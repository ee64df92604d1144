# docs/contributing.md describes these targets.

PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip
PYTEST := $(BIN)/python -m pytest -n 2

DISTRIBUTIONS ?= . $(patsubst %/pyproject.toml,%,$(wildcard \
	plugins/*/pyproject.toml conformance/pyproject.toml examples/*/pyproject.toml))
FOLDERS := $(addprefix ./,$(DISTRIBUTIONS))
EDITABLE := $(addprefix --editable ,$(FOLDERS))

# Versions are in constraints.txt.
RUNNER_PACKAGES := gfloat hypothesis pytest threadpoolctl
TEST_PACKAGES := $(RUNNER_PACKAGES) hatchling import-linter ipython mypy pytest-xdist ruff
TOOL_PACKAGES := huggingface_hub jax safetensors torch torchao transformers uv wgpu
CONDA_PACKAGES := mesa-lavapipe libvulkan-loader spirv-tools vulkan-validation-layers lld
CONDA_PACKAGES += libvulkan-headers
CONDA_PACKAGES += hip-runtime-amd llvm-tools-21
DAWN := webgpu@0.6.2
ifeq ($(shell uname -s),Linux)
TEST_PACKAGES += nvidia-cuda-nvcc nvidia-cuda-nvdisasm
TOOL_PACKAGES += nvidia-cuda-nvcc-cu12 triton
endif

.PHONY: demo test lint docs tools test-slow test-all test-pythons conform dist wheels gpu-check
.DELETE_ON_ERROR:

demo: .venv/.installed
	@$(BIN)/coopmat demo

test: .venv/.testing
	$(PYTEST)

lint: .venv/.testing
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/check_packaging.py

docs: .venv/.installed
	$(BIN)/python scripts/make_docs.py

tools: .venv/.tools .tools/env.sh .tools/dawn/.installed
	@sh scripts/chromium.sh

test-slow: tools
	. .tools/env.sh && COOPMAT_REQUIRE_TOOLS=1 $(PYTEST) -m "slow and not gpu"

test-all: tools
	. .tools/env.sh && COOPMAT_REQUIRE_TOOLS=1 $(PYTEST) -m "not gpu"

# The newest dependencies on each of PYTHONS, and then the oldest that we allow on ours.
PYTHONS ?= python3.12 python3.13
ELSEWHERE = $(BIN)/uv venv --quiet --clear --python $(1) .tools/other \
	&& $(BIN)/uv pip install --quiet --python .tools/other $(2) $(EDITABLE) \
	&& $(BIN)/uv pip install --quiet --python .tools/other $(RUNNER_PACKAGES) ipython \
	&& .tools/other/bin/coopmat demo \
	&& .tools/other/bin/coopmat conform --device cpu -k control/ --html .tools/other/report.html \
	&& .tools/other/bin/python -m pytest -q $(addprefix core/tests/,cli ir language plugin runtime)
test-pythons: | $(BIN)/pip
	$(PIP) install --quiet --constraint constraints.txt uv
	for python in $(PYTHONS); do $(call ELSEWHERE,$$python) || exit 1; done
	$(call ELSEWHERE,$(BIN)/python,--resolution lowest-direct)

dist: .venv/.testing
	$(BIN)/python scripts/check_packaging.py dist

# What CI has no time for. DEVICES and LEVEL choose other runs.
DEVICES ?= cpu c sim:sm_80 emu:sm_80 sim:sm_120a emu:sm_120a
LEVEL ?= full
conform: .venv/.installed
	status=0; for device in $(DEVICES); do \
		$(BIN)/coopmat conform --device $$device --level $(LEVEL) --jobs 2 || status=1; \
	done; exit $$status

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("coopmat needs Python 3.11 or later: name one with make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/.installed: $(addsuffix /pyproject.toml,$(DISTRIBUTIONS)) constraints.txt | $(BIN)/pip
	$(PIP) install --quiet --constraint constraints.txt $(EDITABLE)
	@touch $@

.venv/.testing: .venv/.installed Makefile
	$(PIP) install --quiet --constraint constraints.txt $(TEST_PACKAGES)
	@touch $@

.venv/.tools: .venv/.testing scripts/build_pycuda.py
	$(PIP) install --quiet --constraint constraints.txt $(TOOL_PACKAGES)
	$(BIN)/python scripts/build_pycuda.py
	@touch $@

.tools/env.sh: Makefile scripts/conda_tools.sh
	sh scripts/conda_tools.sh $(CONDA_PACKAGES)

.tools/dawn/.installed: Makefile
	npm install --silent --prefix .tools/dawn --no-package-lock --ignore-scripts $(DAWN)
	@touch $@

# For a GPU machine without a network. WHEELS_PYTHON=3.12 names its Python, if that is not ours.
# The first step builds what is published only as source.
WHEELS := --quiet --constraint constraints.txt pip hatchling editables $(RUNNER_PACKAGES) $(FOLDERS)
wheels: | $(BIN)/pip
	$(PIP) wheel $(WHEELS) --wheel-dir .tools/built
	$(PIP) download $(WHEELS) --dest wheels --find-links .tools/built --only-binary :all: \
		$(if $(WHEELS_PYTHON),--python-version $(WHEELS_PYTHON))

ifeq ($(wildcard wheels/*.whl),)
gpu-check: .venv/.testing
	$(BIN)/python scripts/gpu_check.py $(DISTRIBUTIONS)
else
# The new environment sees the packages of $(PYTHON), such as its torch, and changes none of them.
OFFLINE := .tools/offline
gpu-check:
	$(PYTHON) -m venv --clear --without-pip $(OFFLINE)
	$(PYTHON) -c 'import sys; print(*(p for p in sys.path if p.endswith("-packages")), sep="\n")' \
		> "$$(echo $(OFFLINE)/lib/python*/site-packages)/zz_outer.pth"
	$(OFFLINE)/bin/python $(lastword $(wildcard wheels/pip-*.whl))/pip install --quiet \
		--no-index --find-links wheels $(RUNNER_PACKAGES) $(EDITABLE)
	$(OFFLINE)/bin/python scripts/gpu_check.py $(DISTRIBUTIONS)
endif
