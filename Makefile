PYTHON ?= python3
BIN := .venv/bin

.PHONY: book lab test test-all lint

book: .venv/installed
	$(BIN)/xaibook build

lab: .venv/installed
	$(BIN)/xaibook lab $(ARGS)

# Most tests are too small to keep two threads busy, so each core takes whole files.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test: .venv/installed
	$(PYTEST) -m "not slow"

test-all: .venv/installed
	$(PYTEST) -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Quantus brings opencv-python, whose cv2 needs libGL. Installing the headless build last makes cv2 work on servers.
.venv/installed: pyproject.toml constraints.txt
	@$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -c 'import platform, sys; \
	sys.version_info < (3, 11, 5) and sys.exit("xaibook needs Python 3.11.5 or later, and %s is %s. Remove any .venv, then run: make PYTHON=/path/to/a/newer/python" % (sys.executable, platform.python_version())); \
	mac = platform.mac_ver()[0]; \
	mac and (int(mac.split(".")[0]) < 15 or platform.machine() != "arm64") and sys.exit("The pinned packages need macOS 15 or later on Apple silicon, and this Python runs on macOS %s, %s. Use a native Python, upgrade macOS, or run the notebooks on Colab." % (mac, platform.machine()))'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m pip install --constraint constraints.txt --force-reinstall --no-deps opencv-python-headless
	touch $@
