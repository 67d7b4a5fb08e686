PYTHON ?= python3
BIN := .venv/bin

EXTRAS ?= postgresql
WHEELS ?= wheels

.PHONY: demo ohif test lint bench wheels test-offline

demo: .venv/.serving
	$(BIN)/node demo

test: .venv/.developing
	$(BIN)/pytest -n 2 --dist loadfile

# The OHIF viewer's built files, for the test that opens results in it.
ohif: .venv/share/ohif/index.html

lint: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.developing
	$(BIN)/python -m benchmarks

# Everything that an installation without a package index needs, for this platform and Python version.
wheels: | $(BIN)/python
	rm -f $(WHEELS)/*.whl
	$(BIN)/python -m pip wheel --quiet --wheel-dir $(WHEELS) '.[$(EXTRAS)]'
	cp config.toml deploy/bonescan-node.service $(WHEELS)

test-offline: wheels
	directory=$$(mktemp -d) && trap 'rm -r $$directory' EXIT && $(BIN)/python -m venv $$directory && \
	$$directory/bin/pip --isolated install --quiet --no-index --find-links $(WHEELS) 'bonescan-node[$(EXTRAS)]' && \
	cd $$directory && bin/node demo

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.serving: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.developing: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[train,postgresql,dev]'
	touch $@ .venv/.serving

.venv/share/ohif/index.html: | $(BIN)/python
	mkdir -p $(@D)
	cd $(@D) && archive=$$(npm pack --silent @ohif/app@3.12.10) && tar -xzf $$archive --strip-components=2 package/dist && rm $$archive
