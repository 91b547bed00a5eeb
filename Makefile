# Every target sets up what it needs in .venv, at the versions in constraints.txt.

MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
# More arguments for `kvrelay serve`, or for pytest.
ARGS =
# The PyTorch build: auto, cpu, xpu or cuda.
DEVICE = auto
PYTHON = python3

VENV = .venv
BIN = $(VENV)/bin
PIP_INSTALL = $(BIN)/python -m pip install --constraint constraints.txt
CSRC = engine/ops/cpu/csrc
CXX_FILES = $(shell find $(CSRC) -name '*.cpp' -o -name '*.cc' -o -name '*.h')

.PHONY: serve install test lint format stubs
.DEFAULT_GOAL = install

install: $(VENV)/.kvrelay

serve: install
	@exec $(BIN)/kvrelay serve $(MODEL) $(ARGS)

test: install $(VENV)/.dev-tools
	$(BIN)/pytest $(ARGS)

lint: install $(VENV)/.dev-tools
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

$(VENV)/.%-tools: pyproject.toml constraints.txt | $(VENV)/.created
	$(BIN)/python scripts/list_requirements.py $* > $@.txt
	$(PIP_INSTALL) --quiet --requirement $@.txt
	@mv $@.txt $@

# Without build isolation the tools' paths stay the same, so only changed sources are compiled.
$(VENV)/.kvrelay: $(VENV)/.build-tools CMakeLists.txt $(shell find $(CSRC)) | $(VENV)/.torch-$(DEVICE)
	@echo "Installing kvrelay and compiling its kernels. The first time takes a few minutes."
	$(PIP_INSTALL) --quiet --no-build-isolation --config-settings=build-dir=build/editable --editable .
	@touch $@
