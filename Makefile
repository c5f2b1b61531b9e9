PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test bench gpu

demo: .venv/installed
	$(BIN)/fuseline demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal

bench: .venv/installed-peers
	$(BIN)/fuseline bench
	$(BIN)/python benchmarks/fused_batch_norm.py

# Installs nothing: it takes the machine's own PyTorch, Triton, pytest, pytest-xdist and Hypothesis.
gpu:
	PYTHONPATH=src $(PYTHON) benchmarks/gpu.py

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Fuseline needs Python 3.11 or newer; name one as in: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	touch $@

# Without its dependencies, OpenVINO comes without its telemetry package.
.venv/installed-peers: .venv/installed
	$(INSTALL) onnx onnxruntime
	$(INSTALL) --no-deps openvino
	touch $@
