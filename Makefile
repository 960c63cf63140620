# Every target sets up what it needs, in .venv and .deps. ARGS goes to pytest: make test ARGS='-k eviction'
PYTHON ?= python3
SET_UP = $(PYTHON) scripts/environment.py
BIN = .venv/bin
HAS_VLLM = $(shell $(PYTHON) -c 'import importlib.util as u; print("yes" if u.find_spec("vllm") else "")')

# Without cached bytecode vLLM takes twice as long to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-core lint stress bench

help:
	@echo "make demo       two real vLLM engines share a document's KV (on your vLLM, if you have one)"
	@echo "make test       all tests, on a CPU build of vLLM"
	@echo "make test-core  the tests that need no vLLM"
	@echo "make stress     10,000 kills and stops, a million verified reads, 200,000 blocks (minutes)"
	@echo "make bench      the benchmarks, beside the peers (half an hour; some of them: ARGS='pool engine')"
	@echo "make lint       ruff, mypy and import-linter"

demo:
	@$(SET_UP) $(if $(HAS_VLLM),overlay,engine)
	@$(if $(HAS_VLLM),.deps/overlay/bin,$(BIN))/python examples/demo.py

# The later runs may select nothing (pytest's status 5) when ARGS narrows the tests.
test:
	@$(SET_UP) tests
	$(BIN)/python -m pytest $(ARGS)
	PYTHONPATH="$(CURDIR)/.deps/vllm-0.35" $(BIN)/python -m pytest tests/plugins $(if $(ARGS),$(ARGS) || [ $$? = 5 ])
	for release in 0.33 0.34; do \
	    PYTHONPATH="$(CURDIR)/.deps/vllm-$$release" $(BIN)/python -m pytest tests/plugins -m every_release \
	        $(if $(ARGS),$(ARGS) || [ $$? = 5 ]) || exit; \
	done

test-core:
	@$(SET_UP) core
	$(BIN)/python -m pytest --ignore tests/engine --ignore tests/plugins -m "not (engine or scheduler or tier or cuda)" $(ARGS)

stress:
	@$(SET_UP) core
	$(BIN)/python -m tests.stress $(ARGS)

bench:
	@$(SET_UP) bench
	$(BIN)/python -m tests.benchmarks $(ARGS)

lint:
	@$(SET_UP) engine
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
