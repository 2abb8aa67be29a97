PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-as-users lint docs bench notebooks

run: .venv/installed
	$(BIN)/jaxdrop verify $(ARGS)

test: .venv/installed-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

# Some of the tests again, compiled as users do: with no flags for XLA.
test-as-users: export XLA_FLAGS :=
test-as-users: .venv/installed-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/test_flax_nnx.py tests/test_filters.py $(ARGS)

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

.venv/installed-%: .venv/installed
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
