PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal
# The oldest systems that every pin has a wheel for. OpenVINO sets the glibc on ARM.
PLATFORMS := x86_64-manylinux_2_28 aarch64-manylinux_2_35 aarch64-apple-darwin x86_64-pc-windows-msvc
OLDEST_MACOS := 14.0

.PHONY: demo test test-all test-platforms test-windows test-arm test-macho pins docs bench gpu

demo: .venv/installed
	$(BIN)/fuseline demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(PYTEST) -m "not slow"

test-all: pins test
	FULL_SAMPLES=1 $(PYTEST) -m slow

# An install proves the pins only for this system and its build of PyTorch. This reads the published wheels' metadata.
pins: .venv/installed-dev
	@set -e; for platform in $(PLATFORMS); do \
		echo "Resolving the pins for $$platform"; \
		MACOSX_DEPLOYMENT_TARGET=$(OLDEST_MACOS) $(BIN)/uv pip compile pyproject.toml constraints.txt --extra dev \
			--python $(BIN)/python --python-platform $$platform --only-binary :all: --system-certs --quiet >/dev/null; \
	done

docs: .venv/installed-dev
	$(BIN)/mkdocs build

bench: .venv/installed-peers
	$(BIN)/fuseline bench
	$(BIN)/python benchmarks/start_up.py
	$(BIN)/python benchmarks/fused_batch_norm.py

include platforms/setup.mk

test-platforms: test-windows test-arm test-macho

test-windows: $(EMULATORS)/windows/installed
	platforms/python-windows -m pytest -m "not slow" @platforms/windows.txt

test-arm: $(EMULATORS)/arm/installed $(EMULATORS)/arm/proc/cpuinfo
	platforms/python-arm -m pytest -m "not slow" @platforms/arm.txt

test-macho: $(EMULATORS)/arm/installed $(EMULATORS)/arm/proc/cpuinfo
	PYTHONPATH=platforms platforms/python-arm -m pytest -m "not slow" -p macho @platforms/macho.txt

# Installs nothing: it takes the machine's own PyTorch, Triton, pytest, pytest-xdist and Hypothesis.
gpu:
	PYTHONPATH=src $(PYTHON) benchmarks/gpu.py

# An editable install compiles no bytecode, and where Python may write none, every start would pay for that.
.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Fuseline needs Python 3.11 or newer; name one as in: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	$(BIN)/python -m compileall -q src
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	touch $@

# Without its dependencies, OpenVINO comes without its telemetry package.
.venv/installed-peers: .venv/installed
	$(INSTALL) onnxruntime
	$(INSTALL) --no-deps openvino
	touch $@
