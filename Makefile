# Every target first makes .venv and installs what it needs. The kernels are compiled by the install.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find jaxrnn -name '*.h' -o -name '*.cc' -o -name CMakeLists.txt)

.PHONY: demo test test-peers lint docs bench
.SECONDARY:

demo: .venv/demo.installed
	$(BIN)/python examples/speaker_id.py

# gymnax's own requirements would hold JAX back.
test: .venv/test.installed
	$(BIN)/pip install --quiet --no-deps 'gymnax>=1.1'
	$(BIN)/pytest -n auto --ignore=tests/peers

# Needs the program espeak-ng, which speaks the test audio. Of the two pretrained models' packages
# only the weights are read.
test-peers: .venv/peers.installed
	$(BIN)/pip install --quiet --no-deps silero-vad==6.3 g2p_en==2.1.0
	$(BIN)/pytest -n auto tests/peers

lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright jaxrnn
	$(BIN)/lint-imports

docs: .venv/docs.installed
	$(BIN)/sphinx-build --fail-on-warning --quiet docs build/docs

bench: .venv/bench.installed
	$(BIN)/python benchmarks/cpu.py --chart docs/speed.png
	$(BIN)/python benchmarks/cpu.py --off-grid
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/scaling.py --off-grid

.venv/installed: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

# Adds an extra of the package just installed. Naming it by its path would compile it again.
.venv/%.installed: .venv/installed
	$(BIN)/pip install --quiet 'jaxrnn[$*]'
	touch $@

include tests/native/checks.mk
include tests/backends/cuda/gpu.mk
