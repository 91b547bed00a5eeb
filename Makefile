# Every target sets up what it needs in .venv, at the versions in constraints.txt.

MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
# More arguments for `kvrelay serve`, or for pytest.
ARGS =
# The PyTorch build: auto, cpu, xpu or cuda.
DEVICE = auto
PYTHON = python3
# Test processes. Every mesh that a test starts uses all cores, so more would only get in the way.
JOBS = $(shell n=$$(nproc); echo $$((n < 4 ? n : 4)))

VENV = .venv
BIN = $(VENV)/bin
PIP_INSTALL = $(BIN)/python -m pip install --constraint constraints.txt
# The ipex extra needs an older torch, and so an environment of its own.
IPEX = .venv-ipex
IPEX_INSTALL = $(IPEX)/bin/python -m pip install --quiet --constraint $(IPEX)/constraints.txt
# Intel's Triton would overwrite NVIDIA's, so it has a folder of its own.
TRITON_XPU = $(VENV)/triton-xpu
# A file's tests stay together, so that its servers start once. Files go in the order of their
# paths, which starts the longest ones early.
PYTEST = $(BIN)/pytest --numprocesses=$(JOBS) --dist=loadfile --no-loadscope-reorder
CSRC = engine/backends/cpu/csrc
CXX_FILES = $(shell find $(CSRC) -name '*.cpp' -o -name '*.cc' -o -name '*.h')

.PHONY: serve install test test-slow test-all test-gpu report-gpu test-xpu-compile install-ipex test-ipex lint format stubs
.DEFAULT_GOAL = install

install: $(VENV)/.kvrelay

serve: install
	@exec $(BIN)/kvrelay serve $(MODEL) $(ARGS)

test test-slow test-all: install $(VENV)/.dev-tools $(VENV)/.triton

# Every feature, once.
test:
	$(PYTEST) -m "not slow" $(ARGS)

# The rest: the sanitiser, every fault on every kind of node, and the long runs of real models.
test-slow:
	$(PYTEST) -m slow $(ARGS)

test-all:
	$(PYTEST) $(ARGS)

# Its whole output suits a bug report, so the tests run even if the doctor finds a problem.
test-gpu: install $(VENV)/.dev-tools
	@device=$$($(BIN)/python scripts/find_gpu.py $(DEVICE)) || exit 1; \
	$(BIN)/kvrelay doctor --device $$device; healthy=$$?; \
	KVRELAY_TEST_DEVICE=$$device $(BIN)/pytest tests/engine/backends/gpu tests/mesh/test_gpu_decode.py $(ARGS) && exit $$healthy

# Runs those tests and the benchmarks, and writes one file that an owner of a card can send us.
report-gpu: install $(VENV)/.dev-tools
	@device=$$($(BIN)/python scripts/find_gpu.py $(DEVICE)) || exit 1; \
	$(BIN)/python -m benchmarks.gpu --device $$device $(ARGS)

test-xpu-compile: install $(VENV)/.dev-tools $(VENV)/.triton-xpu
	PYTHONPATH=$(abspath $(TRITON_XPU)) $(BIN)/pytest tests/engine/backends/gpu/test_compile.py $(ARGS)

install-ipex: $(IPEX)/.kvrelay

test-ipex: install-ipex
	$(IPEX)/bin/python -c "import intel_extension_for_pytorch"  # or its tests would be skipped
	$(IPEX)/bin/pytest tests/engine/backends/test_ipex.py $(ARGS)

lint: install $(VENV)/.dev-tools $(VENV)/.triton
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/python scripts/stubs.py --check

format: $(VENV)/.dev-tools
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

stubs: $(VENV)/.dev-tools
	$(BIN)/python scripts/stubs.py

# Each empty file below records a finished step, so that it runs again only when its inputs change.

$(VENV)/.created:
	@command -v $(PYTHON) >/dev/null || { echo "kvrelay needs Python 3.11 or later, and $(PYTHON) was not found." >&2; exit 1; }
	@$(PYTHON) scripts/check_toolchain.py
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.torch-$(DEVICE): constraints.txt | $(VENV)/.created
	$(BIN)/python scripts/install_torch.py $(DEVICE)
	@rm -f $(VENV)/.torch-* && touch $@

$(VENV)/.triton: $(VENV)/.torch-$(DEVICE)
	$(BIN)/python scripts/install_triton.py
	@touch $@

# Pinned here, since constraints.txt would also hold back the later one that torch's XPU build needs.
$(VENV)/.triton-xpu: | $(VENV)/.created
	$(PIP_INSTALL) --quiet --no-deps --upgrade --target $(TRITON_XPU) triton-xpu==3.3.0b1
	@touch $@

$(VENV)/.%-tools: pyproject.toml constraints.txt | $(VENV)/.created
	$(BIN)/python scripts/list_requirements.py $* > $@.txt
	$(PIP_INSTALL) --quiet --requirement $@.txt
	@mv $@.txt $@

# Without build isolation the tools' paths stay the same, so only changed sources are compiled.
$(VENV)/.kvrelay: $(VENV)/.build-tools CMakeLists.txt $(shell find $(CSRC)) | $(VENV)/.torch-$(DEVICE)
	@echo "Installing kvrelay and compiling its kernels. The first time takes a few minutes."
	$(PIP_INSTALL) --quiet --no-build-isolation --config-settings=build-dir=build/editable --editable .
	@touch $@

$(IPEX)/.kvrelay: pyproject.toml constraints.txt CMakeLists.txt $(shell find $(CSRC))
	@$(PYTHON) scripts/check_toolchain.py
	test -x $(IPEX)/bin/pip || $(PYTHON) -m venv $(IPEX)
	grep -vE '^(torch|triton)==' constraints.txt > $(IPEX)/constraints.txt
	$(IPEX_INSTALL) hypothesis pytest pytest-asyncio pytest-timeout psutil \
		$$($(IPEX)/bin/python scripts/list_requirements.py build)
	$(IPEX_INSTALL) --no-build-isolation --config-settings=build-dir=$(IPEX)/build --editable '.[ipex]'
	@touch $@
