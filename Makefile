PYTHON ?= python3
BIN := .venv/bin
INPUTS := pyproject.toml requirements.txt
EVERY_EXTRA := test,lint,oracles,huggingface,ctranslate2,tensorflow
PYTEST := $(BIN)/python -m pytest --numprocesses=2 --dist=loadgroup
WHOLE_RUNS := adapters corpora corpus_files docs fast hosts resuming stored_formats time training \
	work_directories
OTHER_TOOLS := benchmarks export families marian njunmt
MORE_TESTS := $(patsubst %,tests/test_%.py,models $(WHOLE_RUNS) $(OTHER_TOOLS))

.PHONY: demo test test-more test-slow setup lint benchmark quality peers

# Trains on the built-in corpus, translates its test set and prints BLEU.
demo: .venv/has-base
	$(BIN)/python train.py --config=configs/transformer.py --workdir=runs/demo
	$(BIN)/python decode.py --model=runs/demo --input=runs/demo/built-in/test.en \
		--output=runs/demo/test.out --reference=runs/demo/built-in/test.de

test: .venv/has-test
	$(PYTEST) $(addprefix --ignore=,$(MORE_TESTS))

# Every mix of parts, whole training runs, and comparisons with other tools.
test-more: .venv/has-everything
	$(PYTEST) $(MORE_TESTS)

test-slow: .venv/has-test
	$(PYTEST) -m slow

# Also installs PyTorch and TensorFlow, which the tests of import and export compare against.
setup: .venv/has-everything

lint: .venv/has-everything
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-base: $(INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/has-test: $(INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@ .venv/has-base

.venv/has-everything: $(INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$(EVERY_EXTRA)]'
	touch $@ .venv/has-test .venv/has-base

# Times nmt-jax beside its peers. ARGS can name suites and options: see docs/performance.md.
benchmark: .venv/has-everything peers
	$(BIN)/python -m benchmarks $(ARGS)

# Trains and scores the runs in docs/results.md, which takes hours on a CPU.
quality: .venv/has-everything
	$(BIN)/python -m benchmarks quality --scratch=runs/quality $(ARGS)

peers: .venv-peers/has-peers

.venv-peers/has-peers: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement benchmarks/peers.txt
	.venv-peers/bin/python -m pip install --quiet --no-deps sockeye==3.1.34 eole==0.6.4
	touch $@
