# Each target sets up .venv first if it has to. In an environment of your own, pass BIN=.
PYTHON ?= python3
BIN ?= .venv/bin/
READY := $(if $(filter .venv/bin/,$(BIN)),.venv/.ready)

.PHONY: run test test-slow lint test-install site lab paper verify notebooks benchmark

run: $(READY)
	$(BIN)hcnb run default

# Threads that spin while they wait would take the other workers' cores.
PYTEST = OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 $(BIN)pytest -n logical --maxprocesses 4

# A notebook's cells must stay on one worker, hence loadfile. conftest.py orders the files.
test: $(READY)
	$(PYTEST) --nbval --dist loadfile --no-loadscope-reorder -m "not slow"

# The tests of faults that `make test` leaves out.
test-slow: $(READY)
	$(PYTEST) --dist worksteal -m slow

lint: $(READY)
	$(BIN)ruff check .
	$(BIN)ruff format --check .
	$(BIN)mypy hcnb

# From a wheel, or with FROM=git from the last commit, into an environment outside the checkout.
FROM ?= wheel
test-install: $(READY)
	$(BIN)python -m tests.installed $(FROM)

# The README, the manual, the notebooks as they are stored, and the docstrings, as build/site/.
site: $(READY)
	rm -rf build/site build/doctrees build/jupyter_execute
	$(BIN)python -m sphinx --quiet --fail-on-warning --conf-dir docs --doctree-dir build/doctrees . build/site
	$(BIN)python -m tests.built_site build/site

# It serves the whole checkout, so that the notebooks' links to the manual work.
lab: $(READY)
	$(BIN)jupyter lab --LabApp.default_url=/lab/tree/notebooks

# With PINNED=1, it first installs the versions that made the committed records.
paper: $(READY)
	$(if $(PINNED),$(BIN)python -m pip install --constraint constraints.txt --editable .)
	$(BIN)hcnb run paper

# Retrains one checkpoint of Figure 1 in an empty folder, and compares it with the committed one.
# It downloads MNIST, unless HCNB_DATA names a folder that has it.
verify: $(READY)
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
	$(BIN)hcnb run paper --out "$$scratch" --only mnist-500-labels-seed0 && \
	$(BIN)hcnb compare "$$scratch"

# Refreshes the outputs that nbval compares against, like the tests with no cache and no data.
notebooks: $(READY)
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
	TQDM_DISABLE=1 HCNB_DATA="$$scratch" _HCNB_OUTPUT_DIR="$$scratch" \
	$(BIN)jupyter nbconvert --to notebook --inplace --execute --coalesce-streams \
		--ExecutePreprocessor.record_timing=False notebooks/theory.ipynb \
		notebooks/mnist.ipynb notebooks/cifar100.ipynb notebooks/ablations.ipynb

# One missed target fails the whole, but only after the others have been measured.
benchmark: $(READY)
	status=0; \
	for name in speed memory convolutions sampled audit sequential ledger scale workers; do \
		$(BIN)python -m tests.benchmarks.$$name || status=1; \
	done; \
	exit $$status

.venv/.ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "hcnb needs Python 3.11 or newer: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --editable '.[dev]'
	touch $@
