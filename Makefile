PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
SOURCES := ckptcore cli client flows intake service tasks
PACKAGING := pyproject.toml setup.py constraints.txt $(wildcard ckptcore/native/*.[ch])

.PHONY: demo test test-slow lint bench fuzz engines catalogue

demo: .venv/.demo
	$(BIN)/ckptflow demo

test: lint
	$(PYTEST) -m "not slow"

test-slow: .venv/.dev
	$(PYTEST) -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.typing $(BIN)/lint-imports

bench: .venv/.dev .venv/llmcompressor
	$(PIP) py-spy
	$(BIN)/python -m benchmarks.run

fuzz: .venv/.dev
	$(PIP) atheris
	$(BIN)/python -m tests.fuzz.run
	$(BIN)/python -m tests.fuzz.core

catalogue: .venv/.dev
	$(PIP) scipy
	$(BIN)/python -m tools.catalogue

engines: .venv/.dev .venv/engines
	$(BIN)/python -m tools.engines

# vLLM cannot share an environment with Prefect. It borrows torch and transformers from ours.
.venv/engines: tools/engines/requirements.txt | .venv/.dev
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet --no-deps --requirement $<
	$(BIN)/python -c "import sysconfig; print(sysconfig.get_path('purelib'))" > "$$(echo $@/lib/*/site-packages)/borrowed.pth"
	touch $@

# A peer whose pins are not ours.
.venv/llmcompressor: | $(BIN)/python
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet llmcompressor==0.14.0.1 "$$(grep '^torch==' constraints.txt)"

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: $(PACKAGING) | $(BIN)/python
	$(PIP) --editable ".[hf]"
	$(BIN)/python -m compileall -q $(SOURCES)
	touch $@

.venv/.dev: $(PACKAGING) | $(BIN)/python
	$(PIP) --editable ".[dev]"
	$(BIN)/python -m compileall -q $(SOURCES)
	touch $@
