PYTHON ?= python3
BIN := .venv/bin
# One more than CI's cores, as the tests of Ray and of S3 wait for much of their time.
PROCESSES ?= 3

.PHONY: setup demo test quick test-models lint

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rayapp needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_OPTIONS) --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/rayapp train configs/demo.yaml
	$(BIN)/rayapp generate runs/demo --prompt 'The "for" statement' --max-new-tokens 60

PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(PROCESSES) --dist loadgroup --no-loadscope-reorder

test: setup
	$(PYTEST)

quick: setup
	$(PYTEST) -m "not ray" tests/recipe tests/data tests/runs tests/sweeps tests/cluster/test_supervisor.py \
		tests/objectives/test_own_objectives.py tests/pipeline/test_train.py tests/pipeline/test_resume.py tests/test_stored_formats.py

test-models: setup
	$(BIN)/python tests/download_models.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
