# Needs only Python 3.11 or later and make. The first target run installs about 10 GB into .venv.
PYTHON ?= python3
BIN := .venv/bin
# Without byte code, every start of SGLang takes minutes where PYTHONDONTWRITEBYTECODE is set.
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --constraint constraints.txt
# A file's tests share their servers, so a file stays on one worker.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile -q --durations=10
SGLANG_1 := .venv/sglang-1.0.1

.PHONY: demo test test-all test-long test-sglang-1 fuzz lint constraints

demo: .venv/installed
	$(BIN)/kvguard demo

test: .venv/models
	$(PYTEST) -m "not long"

test-all: test test-long test-sglang-1

test-long: .venv/models .venv/deployments
	$(PYTEST) -m long --no-loadscope-reorder

test-sglang-1: .venv/models $(SGLANG_1)
	PYTHONPATH=$(abspath $(SGLANG_1)) $(PYTEST) -m "not long" tests/server tests/properties tests/front
	PYTHONPATH=$(abspath $(SGLANG_1)) $(BIN)/pytest -q tests/deployments/test_hicache_races.py

fuzz: .venv/models $(SGLANG_1)
	$(BIN)/python bench/fuzz.py
	PYTHONPATH=$(abspath $(SGLANG_1)) $(BIN)/python bench/fuzz.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs/support.md: $(wildcard src/kvguard/sglang/flags/*.py) | .venv/installed
	$(BIN)/python -m kvguard.sglang.flags.support > $@.new && mv $@.new $@

# Pins what is installed now.
constraints:
	$(BIN)/uv pip freeze --python $(BIN)/python --exclude-editable --exclude pip > constraints.txt

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(INSTALL) --editable ".[dev]"
	touch $@

.venv/models: .venv/installed
	$(BIN)/python -c "from kvguard.testing import real_model; real_model()"
	touch $@

# For prefill/decode disaggregation. Their own dependencies are SGLang's.
.venv/deployments: .venv/installed
	$(INSTALL) --no-deps mooncake-transfer-engine-non-cuda sglang-router
	touch $@

# Laid over the pinned environment: two of its own pins exist only for GPUs.
$(SGLANG_1): | .venv/installed
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --no-deps --target $@ \
		sglang==1.0.1 meteorjson blake3
