# Each target installs what it needs, into a virtual environment in this folder.

# The tests take a third longer on a Python that was built without optimisation, as pyenv's are. The system's is not.
SYSTEM_PYTHON = $(shell /usr/bin/python3.11 -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null)
TEST_PYTHON = $(if $(filter file,$(origin PYTHON)),$(or $(SYSTEM_PYTHON),$(PYTHON)),$(PYTHON))
PYTHON ?= python3
VENDORS := amazon,snowflake,azure,google,a2a,parquet,demo
BENCH := demo,parquet
PINNED := --constraints constraints.txt
COMPILE := .venv/bin/uv pip compile --quiet --system-certs --universal --python-version 3.11 --no-header --no-annotate
# Many tests wait for a server or a timeout, so two workers would leave two cores half idle.
PYTEST := pytest -n 3 --dist loadgroup
# What needs a vendor's SDK, and the sweeps over many seeds, calls or scripts.
NOT_QUICK := toolsets frameworks airflow test_example_dags.py simulation script/test_like_cpython.py \
	inspection/test_tables.py journal/test_shelf.py $(addprefix engine/test_,memory.py pacing.py giving_up.py table_replay.py)
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

# Without bytecode, every Airflow process takes several times as long to start.
unexport PYTHONDONTWRITEBYTECODE

# $(call environment,FOLDER,PYTHON,WHAT TO INSTALL)
define environment
	@echo "Installing into $(1) ..."
	@test -x $(1)/bin/uv || { $(2) -m venv $(1) && $(1)/bin/pip install --quiet --disable-pip-version-check uv; }
	@$(1)/bin/uv pip install --quiet --system-certs --python $(1) $(3)
endef

# $(call s3,ENVIRONMENT)
# s3fs needs an older botocore than the other tests use. So it goes into a folder that only tests/s3 puts on the path.
define s3
	@rm -rf $(1)/s3
	@$(1)/bin/uv pip install --quiet --system-certs --python $(1) --target $(1)/s3 --no-deps -r constraints-s3.txt
endef

# $(call debian,PROGRAM THAT MUST EXIST,PACKAGES)
define debian
	@ls $(1) >/dev/null 2>&1 || { echo "Installing Debian's $(2) ..."; $(SUDO) apt-get update -qq && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $(2) >/dev/null; }
endef

.PHONY: demo test quick lint browser test-cluster test-versions bench constraints recordings

demo: .venv-demo/ready
	@.venv-demo/bin/managed-agents demo $(ARGS)

test: lint browser .venv/s3/ready
	.venv/bin/$(PYTEST)

quick: lint
	.venv/bin/$(PYTEST) -n 2 -m "not slow" $(addprefix --ignore tests/,$(NOT_QUICK))

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports
	.venv/bin/mypy

browser:
	$(call debian,"$$(command -v chromium || command -v chromium-browser || command -v google-chrome)",chromium)

test-cluster: browser .venv/ready .venv/s3/ready
	$(call environment,.venv,$(PYTHON),$(PINNED) --group cluster)
	$(call debian,/usr/lib/postgresql/*/bin/initdb /usr/bin/redis-server,postgresql redis-server)
	.venv/bin/pytest tests/cluster $(ARGS)

# The newest dependencies on each newer Python, and the lowest that pyproject.toml allows on the oldest.
test-versions: test-on-3.12 test-on-3.13 test-on-lowest

test-on-lowest: browser
	$(call environment,.venv-lowest,$(PYTHON),--resolution lowest-direct -e ".[$(VENDORS)]" --group test)
	$(call s3,.venv-lowest)
	.venv-lowest/bin/$(PYTEST) $(ARGS)

test-on-3.%: browser
	$(call environment,.venv-3.$*,python3.$*,-e ".[$(VENDORS)]" --group test)
	$(call s3,.venv-3.$*)
	.venv-3.$*/bin/$(PYTEST) $(ARGS)

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ARGS)

# The second file has only what s3fs and moto add to the tests' environment, or need in another version.
constraints: .venv/ready
	$(COMPILE) --all-extras --group test --group cluster --output-file constraints.txt pyproject.toml
	grep -Ev '^(boto3|botocore|s3transfer|python-dateutil|wrapt)==' constraints.txt | \
		$(COMPILE) --constraints - --group s3 --output-file constraints-s3.txt
	$(COMPILE) --all-extras --group test $(PINNED) pyproject.toml | grep -v ^python-dateutil== > .venv/tested.txt
	awk -F '[ ;]' 'NR == FNR { pinned[$$1]; next } !($$1 in pinned)' .venv/tested.txt constraints-s3.txt > .venv/pins
	mv .venv/pins constraints-s3.txt

# What the newest agent frameworks emit. The guard and the dummy project keep their clients from looking for a cloud.
recordings:
	$(call environment,.venv-frameworks,$(PYTHON),--upgrade -r tests/frameworks/requirements.txt)
	PYTHONPATH=tests/support/guard:tests/frameworks NO_GCE_CHECK=true AWS_EC2_METADATA_DISABLED=true \
		GOOGLE_CLOUD_PROJECT=dummy GOOGLE_CLOUD_LOCATION=us-central1 .venv-frameworks/bin/python -m recorders

.venv/ready: pyproject.toml constraints.txt
	$(call environment,.venv,$(TEST_PYTHON),$(PINNED) -e ".[$(VENDORS)]" --group test)
	@touch $@

.venv/s3/ready: constraints-s3.txt | .venv/ready
	$(call s3,.venv)
	@touch $@

.venv-demo/ready: pyproject.toml constraints.txt
	$(call environment,.venv-demo,$(PYTHON),$(PINNED) -e ".[demo]")
	@touch $@

.venv-bench/ready: pyproject.toml
	$(call environment,.venv-bench,$(PYTHON),--overrides benchmarks/overrides.txt -e ".[$(BENCH)]" --group bench)
	@touch $@
