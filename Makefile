PYTHON ?= python3
INSTALLED := .venv/.installed

# DVC's stages start `python`, which must be the environment's.
export PATH := $(CURDIR)/.venv/bin:$(PATH)
export DVC_NO_ANALYTICS := 1

.PHONY: install demo test quick lint reference site bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11, 4) or sys.exit("histodg needs Python 3.11.4 or newer: make PYTHON=python3.11")'
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt uv
	.venv/bin/uv pip install --quiet --python .venv/bin/python --compile-bytecode \
		--constraint constraints.txt --editable '.[dev]'
	.venv/bin/python -m compileall -q histodg  # uv compiles all but an editable package
	touch $@

# The second command prints the table also when the first has nothing to do.
demo: $(INSTALLED)
	.venv/bin/dvc repro train
	.venv/bin/dvc repro --single-item --force report

test: $(INSTALLED)
	.venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder -ra

quick: $(INSTALLED)
	.venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m 'not slow'

lint: $(INSTALLED)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

reference: $(INSTALLED)
	.venv/bin/python -m docs.generate

site: $(INSTALLED)
	.venv/bin/mkdocs build --strict

bench: $(INSTALLED)
	.venv/bin/python -m benchmarks.patches
	.venv/bin/python -m benchmarks.training
	.venv/bin/python -m benchmarks.cpu
	.venv/bin/python -m benchmarks.embedding
	.venv/bin/python -m benchmarks.bags
	.venv/bin/python -m benchmarks.packing
	.venv/bin/python -m benchmarks.duplicates
	.venv/bin/python -m benchmarks.sweep
	.venv/bin/python -m benchmarks.streaming
