# Each target sets up what it needs in .venv. PYTHON picks the interpreter for that.
PYTHON ?= python3
BIN := .venv/bin
PACKAGE := .venv/package
INSTALLED := .venv/installed

# The tests start hundreds of Python processes, and compiling the code in each is slow.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick coverage integration lint docs bench chaos fuzz clean

$(PACKAGE): setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(INSTALLED): $(PACKAGE) requirements-dev.txt
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	touch $@

demo: $(PACKAGE)
	$(BIN)/python examples/demo.py

# The tests mostly wait for timers, so they gain from more workers than there are cores.
test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses=8 --dist=worksteal $(ARGS)

# These files are fast, and between them they reach each part of the package.
QUICK := test_admin test_arguments test_package test_telemetry bus/test_serializers cli/test_lines \
	cli/test_pub connections/test_security consumer/test_acks consumer/test_dead_letters \
	consumer/test_failures kit/test_helpers producer/test_publish producer/test_spool \
	wire/test_recordings workers/test_threads

quick: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses=4 --dist=worksteal --nsq-backend=embedded \
		$(QUICK:%=tests/%.py) $(ARGS)

# The report is also printed if a test fails, as measuring slows the tests that check a time.
coverage: $(INSTALLED)
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest --numprocesses=4 --dist=worksteal $(ARGS); status=$$?; \
	$(BIN)/coverage combine --quiet && $(BIN)/coverage report && exit $$status

# Each worker brings up its own copy of docker-compose.yml on free ports, and takes it down again.
integration: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses=4 --dist=worksteal --nsq-backend=compose -k compose $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(INSTALLED)
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

chaos: $(INSTALLED)
	$(BIN)/python -m tests.chaos $(ARGS)

fuzz: $(INSTALLED)
	$(BIN)/python -m pip install --quiet atheris==3.0.0
	$(BIN)/python -m tests.fuzz $(ARGS)

clean:
	rm -rf .venv .coverage* build dist *.egg-info
