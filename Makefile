PYTHON ?= python3
BIN := .venv/bin

.PHONY: book test lint

book: .venv/installed
	$(BIN)/xaibook build

# Most tests are too small to keep two threads busy, so each core takes whole files.
test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Quantus brings opencv-python, whose cv2 needs libGL. Installing the headless build last makes cv2 work on servers.
.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m pip install --constraint constraints.txt --force-reinstall --no-deps opencv-python-headless
	touch $@
