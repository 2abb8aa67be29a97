PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-nnx lint docs bench notebooks

run: .venv/installed
	$(BIN)/jaxdrop verify $(ARGS)

test: .venv/installed-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

# Flax NNX cannot be imported with the latest JAX, so its tests get an earlier one.
# They also compile as users do, with no flags for XLA.
test-nnx: export XLA_FLAGS :=
test-nnx: export PYTHONPATH := $(CURDIR)/.venv/jax-for-nnx
test-nnx: .venv/installed-test .venv/jax-for-nnx
	$(BIN)/python -c "import flax.nnx"
	$(BIN)/pytest -m nnx --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-docs
	PATH="$(BIN):$$PATH" zensical build --clean --strict

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

notebooks: .venv/installed-notebooks
	$(BIN)/jupyter nbconvert --execute --inplace --ClearMetadataPreprocessor.enabled=True \
		--ClearMetadataPreprocessor.preserve_nb_metadata_mask=kernelspec notebooks/*.ipynb

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/jax-for-nnx: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ jax==0.12.1 jaxlib==0.12.1

.venv/installed-%: .venv/installed
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
