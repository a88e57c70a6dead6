# The version in .python-version has a wheel of every library. On a later one, pip compiles pyclipper.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
# pip leaves bytecode to the first import. If none were kept, each process would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-interop lint

demo: .venv/demo.stamp
	$(BIN)/python examples/demo.py

# Two workers, each with one thread for torch, whose idle threads would spin on the other's core.
test: .venv/dev.stamp
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

# Opt-in: real llama.cpp and Ollama servers, LiteLLM and schemathesis; nginx and Firefox if on PATH. It needs micromamba.
test-interop: .venv/dev.stamp .venv/llama/bin/llama-server .venv/ollama/bin/ollama
	$(BIN)/pip install --quiet --group interop
	LLAMA_SERVER=.venv/llama/bin/llama-server OLLAMA=.venv/ollama/bin/ollama $(BIN)/pytest -rP tests/interop

.venv/llama/bin/llama-server: | .venv/demo.stamp
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/llama --channel conda-forge "llama.cpp=*=cpu*"

.venv/ollama/bin/ollama: | .venv/demo.stamp
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/ollama --channel conda-forge "ollama=*=cpu*"

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

.venv/demo.stamp: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet --no-compile --editable . reportlab
	touch $@

.venv/dev.stamp: .venv/demo.stamp
	$(BIN)/pip install --quiet --no-compile --editable ".[benchmarks,haystack,langchain,llama-index,lora,mcp,server]" --group dev
	touch $@
