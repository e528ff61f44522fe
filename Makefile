PYTHON ?= python3
BIN := .venv/bin
STUBS := allocator/offerd/v1/resources_pb2.py

.PHONY: demo test lint bench clean

demo: .venv/installed $(STUBS)
	$(BIN)/offerd demo

test: .venv/installed-dev $(STUBS)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-dev $(STUBS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed $(STUBS)
	$(BIN)/python -m bench

clean:
	rm -rf .venv .tools allocator/offerd/v1/*_pb2*

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@ .venv/installed

# Installing generates the stubs; this keeps them current when a .proto file changes.
$(STUBS): $(wildcard protos/offerd/v1/*.proto) | $(BIN)/pip
	test $@ -nt "$$(ls -t $^ | head -1)" || \
		$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --editable .
