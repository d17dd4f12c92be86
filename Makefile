# Each target builds the virtual environment it needs from constraints.txt.
PYTHON ?= python3
DEMO := .venv-demo
DEV := .venv
TRAIN := .venv-train
# Release 0.2 at its own pins, for the upgrade in the chaos run.
RELEASED := build/release-0.2
OLDEST := .venv-oldest
NEWEST := .venv-newest
NEWEST_PYTHON ?= python3.14
# Hugging Face's datasets, against which the preparation is timed.
PEER := build/datasets
UV := build/uv
RESOLVE := $(UV)/bin/uv pip compile --quiet --python $(UV)/bin/python pyproject.toml
RESOLVE_OLDEST := $(RESOLVE) --extra test --constraints build/floors.txt
# No one version of importlib-metadata suits both the SageMaker SDK and Airflow on Python 3.12.
AS_PINS := --no-emit-package importlib-metadata --no-annotate --custom-compile-command 'make constraints'
PYTEST_ARGS ?=
EVERY_CORE := -n logical --dist worksteal

export MLFLOW_DISABLE_TELEMETRY = true
export DO_NOT_TRACK = true

.PHONY: demo test test-quick test-oldest test-newest lint test-ui test-examples test-train test-aws
.PHONY: docs test-agentscope chaos bench surface clean constraints check-constraints

demo: $(DEMO)/.installed
	$(DEMO)/bin/agentrft demo $(ARGS)

test: lint
	$(DEV)/bin/pytest $(EVERY_CORE) $(PYTEST_ARGS)

test-quick: $(DEV)/.installed
	$(DEV)/bin/pytest $(EVERY_CORE) \
		-m 'not (slow or chaos or ui or train or aws or agentscope or examples)' $(PYTEST_ARGS)

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest $(EVERY_CORE) $(PYTEST_ARGS)

test-newest: $(NEWEST)/.installed
	$(NEWEST)/bin/pytest $(EVERY_CORE) $(PYTEST_ARGS)

lint: $(DEV)/.installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

docs: $(DEV)/.installed
	AIRFLOW_HOME="$(CURDIR)/build/airflow" $(DEV)/bin/sphinx-build --fail-on-warning --nitpicky --fresh-env --quiet docs build/site
	@echo "Open build/site/index.html"

test-ui: $(DEV)/.installed
	$(DEV)/bin/pytest -m ui tests/ui $(PYTEST_ARGS)

test-examples: $(DEV)/.installed
	$(DEV)/bin/pytest -m examples tests/local/demo tests/release tests/docs $(PYTEST_ARGS)

test-train: $(TRAIN)/.installed
	$(TRAIN)/bin/python -c "from airflow_agentrft.local.rehearsal.download import fetch_model; fetch_model()"
	$(TRAIN)/bin/pytest -m train tests/train $(PYTEST_ARGS)

# AgentScope's server binds every interface and makes Ray probe cloud metadata addresses, so it gets only loopback.
test-agentscope: $(DEV)/.installed
	$(PYTHON) -m venv build/agentscope
	$(DEV)/bin/uv pip install --quiet --compile-bytecode --python build/agentscope/bin/python \
		-r tests/agents/agentscope/requirements.txt
	$(DEV)/bin/uv pip install --quiet --python build/agentscope/bin/python --no-deps agentscope-runtime==1.1.6.post2
	AGENTSCOPE_PYTHON="$(CURDIR)/build/agentscope/bin/python" unshare --net $$([ $$(id -u) = 0 ] || echo --map-root-user) \
		sh -c 'ip link set lo up && exec "$$@"' sh $(DEV)/bin/pytest -m agentscope tests/agents/test_agentscope.py $(PYTEST_ARGS)

# Uses your AWS account, and asks first. --confcutdir leaves out tests/conftest.py, which cuts tests off from AWS.
test-aws: $(DEV)/.installed
	AGENTRFT_STACK="$(STACK)" $(DEV)/bin/pytest --confcutdir tests/live -p airflow_agentrft.testing -m aws -s -v \
		tests/live/test_assumptions.py $(PYTEST_ARGS)

chaos: $(DEV)/.installed $(RELEASED)/.installed
	$(DEV)/bin/pytest -m chaos -s tests/chaos $(PYTEST_ARGS)

bench: $(DEV)/.installed $(PEER)/.installed
	for name in waiting throttling handoff datasets prepare early_stop sweep gate bridge pages features; do $(DEV)/bin/python -m benchmarks.$$name || exit 1; done

surface: $(DEV)/.installed
	AIRFLOW_HOME="$(CURDIR)/build/airflow" $(DEV)/bin/python tests/release/surface.py

# One resolution covers every extra, so the pins cannot conflict. It keeps the pins that still fit.
constraints: $(UV)/.installed build/floors.txt
	$(RESOLVE) --all-extras --output-file constraints.txt $(AS_PINS) $(ARGS)
	$(RESOLVE_OLDEST) --output-file constraints-oldest.txt $(AS_PINS) $(ARGS)

check-constraints: $(UV)/.installed build/floors.txt
	$(RESOLVE) --all-extras --constraints constraints.txt >/dev/null
	$(RESOLVE_OLDEST) --constraints constraints-oldest.txt >/dev/null

# Each `name>=version` of pyproject.toml as `name==version`. botocore follows boto3, as on MWAA, and mlflow-skinny
# must equal mlflow.
build/floors.txt: pyproject.toml Makefile
	mkdir -p build
	grep -oE '"[][a-zA-Z0-9-]+>=[0-9.]+' $< | sed -E 's/"|\[.*\]//g; s/>=/==/; /^mlflow-skinny/d; /^boto3/{p;s/boto3/botocore/}' >$@

clean:
	rm -rf $(DEMO) $(DEV) $(TRAIN) $(OLDEST) $(NEWEST) build dist

# $(call install,venv,extras[,constraints[,python]])
define install
	$(or $(4),$(PYTHON)) -m venv $(1)
	$(1)/bin/pip install --quiet -c constraints.txt uv
	$(1)/bin/uv pip install --quiet --compile-bytecode --python $(1)/bin/python -c $(or $(3),constraints.txt) $(2)
endef

# verl is unpacked beside an environment, not into it: tests read its configs and never import it.
unpack_verl = $(1)/bin/uv pip install --quiet --python $(1)/bin/python --no-deps --target $(1)/verl verl==0.9.1

# uv alone, so that pins which no longer install can still be mended.
$(UV)/.installed:
	$(PYTHON) -m venv $(UV)
	$(UV)/bin/pip install --quiet -c constraints.txt uv
	touch $@

$(PEER)/.installed: constraints.txt
	$(call install,$(PEER),datasets)
	touch $@

$(DEMO)/.installed: pyproject.toml constraints.txt
	$(call install,$(DEMO),-e '.[local]')
	touch $@

$(DEV)/.installed: pyproject.toml constraints.txt
	$(call install,$(DEV),-e '.[dev]')
	$(call unpack_verl,$(DEV))
	touch $@

$(OLDEST)/.installed: pyproject.toml constraints-oldest.txt
	$(call install,$(OLDEST),--no-compile-bytecode -e '.[test]',constraints-oldest.txt)
	$(call unpack_verl,$(OLDEST))
	touch $@

$(NEWEST)/.installed: pyproject.toml constraints.txt
	$(call install,$(NEWEST),--no-compile-bytecode -e '.[test]',,$(NEWEST_PYTHON))
	$(call unpack_verl,$(NEWEST))
	touch $@

$(RELEASED)/.installed: | $(DEV)/.installed
	git archive --prefix=$(RELEASED)/source/ f59b10e | tar -x
	$(PYTHON) -m venv $(RELEASED)
	$(DEV)/bin/uv pip install --quiet --compile-bytecode --python $(RELEASED)/bin/python \
		-c $(RELEASED)/source/constraints.txt './$(RELEASED)/source[local,chaos]'
	touch $@

# pip installs torch, so that an index or a folder of wheels set up for pip can supply its CPU build.
$(TRAIN)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(TRAIN)
	$(TRAIN)/bin/pip install --quiet -c constraints.txt torch
	$(call install,$(TRAIN),-e '.[train]' pytest pytest-timeout hypothesis)
	touch $@
