# Needs only Python 3.11 or later and make. The first target run installs about 10 GB into .venv.
PYTHON ?= python3
BIN := .venv/bin
# Without byte code, every start of SGLang takes minutes. With `BYTECODE=`, a module gets it when first imported.
BYTECODE ?= --compile-bytecode
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/uv pip install --python $(BIN)/python $(BYTECODE) --constraint constraints.txt
# A file's tests share their servers, so a file stays on one worker. tests/conftest.py orders the files.
WORKERS ?= 2
PYTEST := $(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder -q --durations=20 -m 'not matrix'
RECORDS := .pytest_cache/citations
SGLANG_1 := .venv/sglang-1.0.1
LITELLM := .venv/litellm/bin/litellm

.PHONY: demo test test-all test-long test-matrix test-sglang-1 citations fuzz lint constraints prepare

demo: .venv/installed
	$(BIN)/kvguard demo

test: .venv/models
	$(PYTEST) --quick

# One run, so that the workers share out all files. It records which functions each test runs.
test-all: .venv/models .venv/deployments $(SGLANG_1)
	rm -rf $(RECORDS)
	CITATIONS_RECORDS=$(abspath $(RECORDS)) $(PYTEST)
	$(MAKE) --no-print-directory test-sglang-1 citations

test-long: .venv/models .venv/deployments
	$(PYTEST) -m 'long and not matrix'

# What CI has no time for: the further cases, and then every deployment on SGLang 1.0.1.
test-matrix: .venv/models .venv/deployments .venv/nixl $(SGLANG_1) $(LITELLM)
	LITELLM=$(abspath $(LITELLM)) $(PYTEST) -m matrix
	PYTHONPATH=$(abspath $(SGLANG_1)) $(PYTEST) -m '' tests/deployments

test-sglang-1: .venv/models $(SGLANG_1)
	PYTHONPATH=$(abspath $(SGLANG_1)) $(PYTEST) --quick tests/server tests/properties tests/front \
		tests/deployments/test_hicache_races.py tests/deployments/test_hicache_erasure.py

# Judges the threat model as it is now by the records of the last `make test-all`.
citations: .venv/installed
	$(BIN)/python tests/citations/judge.py $(RECORDS)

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

# All that `test-all` needs. The import writes byte code once, which each worker would otherwise write.
prepare: .venv/models .venv/deployments $(SGLANG_1)
	SGLANG_PLATFORM=kvguard_cpu $(BIN)/python -W ignore -c \
		"import sglang.srt.entrypoints.http_server, sglang.srt.models.registry"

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

# For prefill/decode disaggregation and fleets. Their own dependencies are SGLang's.
.venv/deployments: .venv/installed
	$(INSTALL) --no-deps mooncake-transfer-engine-non-cuda sglang-router smg
	touch $@

# An environment of its own, since its pins are not SGLang's.
$(LITELLM): | .venv/installed
	$(BIN)/uv venv --clear --python $(BIN)/python .venv/litellm
	$(BIN)/uv pip install --python .venv/litellm/bin/python "litellm[proxy]==1.108.22"

# It has CUDA in its name, and runs without a GPU.
.venv/nixl: .venv/installed
	$(INSTALL) --no-deps nixl nixl-cu13
	touch $@

# Laid over the pinned environment: two of its own pins exist only for GPUs.
$(SGLANG_1): | .venv/installed
	$(BIN)/uv pip install --python $(BIN)/python $(BYTECODE) --no-deps --target $@ \
		sglang==1.0.1 meteorjson blake3
