PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint docs bench notebooks

run: .venv/installed
	$(BIN)/jaxdrop verify $(ARGS)

test: .venv/installed-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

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
