PYTHON ?= python3
BIN := .venv/bin
PINNED := --no-deps --ignore-requires-python
COMPRESSED := --expected_clients_per_round=12 --compression=drive --downlink=change

# In CI pip compiles no file, since most are never imported. Python keeps those that it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup gpu demo test lint unit wheel bench requirements

setup: .venv/.installed

.venv/.installed: requirements.txt setup.cfg fedlean.pth
	@$(PYTHON) fed_core/support.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(if $(CI),--no-compile) $(PINNED) -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --config-settings editable_mode=compat --editable .
	cp fedlean.pth $$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')
	@touch $@

gpu: setup
	$(BIN)/pip install --quiet "$$($(BIN)/pip freeze | sed -n 's/^jax==/jax[cuda12]==/p')"

demo: setup
	$(BIN)/fedlean-compare --num_blocks=5 --replay=covariance --total_rounds=75 --rounds_per_eval=5 \
		--seeds=0 --within=1 --variant='uncompressed:' --variant='compressed: $(COMPRESSED)'

test: lint unit wheel

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

unit: setup
	$(BIN)/pytest -q -n auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

# Installs the wheel with plain pip, outside the checkout, and trains with it.
wheel: setup
	tmp=$$(mktemp -d) && trap 'rm -rf "$$tmp"' EXIT && \
	$(BIN)/python -m build --no-isolation --outdir "$$tmp" . > "$$tmp/build.log" && \
	$(BIN)/python -m venv "$$tmp/env" && cd "$$tmp" && \
	env/bin/pip install --quiet --no-compile fedlean-*.whl && \
	env/bin/pip install --quiet --no-compile $(PINNED) tensorflow-federated==0.87.0 \
		tensorflow-privacy==0.9.0 tensorflow-model-optimization==0.8.1 && \
	env/bin/python -c 'import tensorflow_federated' 2> import.log && \
	env/bin/fedlean-train $(COMPRESSED) --num_blocks=2 --replay=gaussian --total_rounds=5 --devices=XLA_CPU:0

bench: setup
	$(BIN)/python benchmarks/rounds/compare.py --write benchmarks/RESULTS.md

# Pins everything anew, for each Python. It needs uv, which pyproject.toml tells what TFF requires.
requirements:
	echo setuptools | uv pip compile --quiet setup.cfg - --universal --python-version 3.11 \
		--extra tff --extra keras2 --extra pretrained --extra ray --extra dev \
		--no-header --no-annotate | \
	sed -E "s/ and platform_machine.*//; s/python_full_version < '3.14' and //; s/ (;|and) python_full_version < '3.14'$$//" > requirements.txt
