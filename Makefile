# Every target installs what it needs: tools into .venv, the rest into the testbed's
# cache. docs/testing.md describes them.

PYTHON ?= python3
NEWEST := $(shell ls patches/*/series | cut -d/ -f2 | sort -V | tail -n 1)
# The vLLM release for a single tier, `testbed`, `edit` or `release`.
VLLM ?= $(NEWEST)
export STAGEWISE_VLLM = $(VLLM)
WORK ?= work$(filter-out -$(NEWEST),-$(VLLM))

BIN := .venv/bin
TOOLS := .venv/.ready
export PYTHONPATH := tools
TESTBED := $(BIN)/python -m testbed
MARKS := not slow
SEALED := $(filter-out $(NEWEST),$(shell ls patches))
# Two processes, each with a network of its own. A file's tests stay in one of them.
PARALLEL := --dist=loadfile --tx '2*popen//python=python -m testbed.setup.sandbox'

.NOTPARALLEL:
.PHONY: help demo quick test test-full lint format test-tools test-connector \
	test-engines test-infinistore test-upstream test-packaging test-series \
	test-benchmarks test-0.35.0 test-0.10.2 bench families testbed edit export lock release test-families system \
	test-cuda test-image test-sealed test-gpu gpu-bundle gpu-rehearsal coverage census

help: ## list the targets
	@sed -n 's/^\([a-z0-9.-]*\):.*## \(.*\)/\1\t\2/p' Makefile | expand -t 18

$(TOOLS): requirements/dev.txt
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { \
		echo "$(PYTHON) or its venv module is missing. On Debian or Ubuntu, run:" \
			"apt-get install python3 python3-venv" >&2; exit 1; }
	@echo "Installing the tools into .venv ..."
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install -qq --no-deps --requirement $<
	@touch $@

demo: $(TOOLS) ## serve a model with PP2 prefill and PP2 decode, on the CPU
	@$(TESTBED) demo

quick: $(TOOLS) ## the checks for an edit loop, in about 30 seconds
	@$(TESTBED) run pytest -q -m quick tests/connector & connector=$$!; \
		$(MAKE) -s lint && $(BIN)/pytest -q tests/applier/test_apply.py \
			tests/applier/test_diff.py tests/check tests/overlay; \
		tools=$$?; wait $$connector && exit $$tools

TIERS := lint test-tools test-connector test-families test-upstream test-packaging \
	test-engines test-cuda test-series test-benchmarks

test: system $(TOOLS) ## lint, types and tests, with each tier's time; it needs no root
	$(TESTBED) tiers $(TIERS) test-sealed

system:
	@.ci/packages

test-full: system $(TOOLS) ## the same, with the slow tests, the image and InfiniStore; it resumes
	$(TESTBED) tiers --full $(TIERS) $(SEALED:%=test-%) test-image \
		test-infinistore gpu-rehearsal

lint: $(TOOLS) ## ruff, and mypy with the real vLLM for overlay/
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	STAGEWISE_VLLM=$(NEWEST) $(TESTBED) types

format: $(TOOLS) ## let ruff fix what it can
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

test-tools: $(TOOLS) ## the stagewise command, and the overlay's pure modules
	$(BIN)/pytest -q -m '$(MARKS)' tests/applier tests/check tests/commands tests/docs tests/overlay

test-connector: $(TOOLS) ## the connector over real NIXL, with no model
	$(if $(MARKS),,$(TESTBED) libfabric)
	$(TESTBED) run pytest -q -m '$(MARKS)' $(PARALLEL) tests/connector tests/any_release
	$(TESTBED) run --triton pytest -q tests/connector/interpreted

test-families: $(TOOLS) ## vLLM's own model classes under the connector
	$(TESTBED) run pytest -q -m '$(MARKS)' tests/families

test-engines: $(TOOLS) ## full engines against transformers
	$(TESTBED) python
	$(if $(MARKS),,$(TESTBED) front-ends)
	$(TESTBED) run pytest -v -m '$(MARKS)' tests/engines

test-cuda: $(TOOLS) ## full engines that run vLLM's CUDA code, on a fake CUDA
	$(TESTBED) run pytest -v -m '$(MARKS)' tests/cuda

test-infinistore: $(TOOLS) ## the store against real InfiniStore and Redis
	$(TESTBED) guest
	$(TESTBED) run pytest -v tests/infinistore

# A machine that is given a bundle has no network, so it cannot install the tools.
test-gpu: $(if $(BUNDLE),,$(TOOLS)) ## real engines on this machine's GPU; BUNDLE=FILE needs no network
	$(if $(BUNDLE),$(PYTHON),$(BIN)/python) -m testbed.gpu \
		$(if $(BUNDLE),--bundle '$(BUNDLE)') $(GPU_ARGS)

gpu-bundle: $(TOOLS) ## pack what test-gpu needs on a Hopper machine with no network
	$(TESTBED) gpu-bundle dist/gpu-bundle.tar.xz

gpu-rehearsal: gpu-bundle ## run that bundle on the fake CUDA, in a fresh environment
	$(TESTBED) gpu-rehearsal dist/gpu-bundle.tar.xz $(GPU_ARGS)

COVER := test-connector test-families test-upstream test-engines test-cuda
coverage: $(TOOLS) ## list our lines that no test executes; COVER='test-connector' picks tiers
	$(TESTBED) coverage $(if $(ADD),--add) $(COVER)

test-upstream: $(TOOLS) ## vLLM's own tests
	$(BIN)/pytest -q -m '$(MARKS)' tests/upstream

test-packaging: $(TOOLS) ## the package
	$(BIN)/pytest -q -m '$(MARKS)' tests/packaging --ignore=tests/packaging/test_image.py

test-image: $(TOOLS) ## the Dockerfile, under buildah; it needs root
	@.ci/packages --image
	$(BIN)/pytest -q -m '$(MARKS)' tests/packaging/test_image.py

test-series: $(TOOLS) ## the patch files, and that each patch is needed
	$(BIN)/pytest -q -m '$(MARKS)' tests/series

test-benchmarks: $(TOOLS) ## that the benchmarks run and add up; no time is judged
	$(BIN)/pytest -q -m '$(MARKS)' tests/benchmarks

test-sealed: $(TOOLS) ## each sealed series by its hashes, or in full if those have changed
	for release in $(SEALED); do \
		STAGEWISE_VLLM=$$release $(BIN)/pytest -q -k 'pinned or header or docs' \
			tests/series/test_sealed.py tests/series/test_series.py \
			|| $(MAKE) test-$$release || exit; \
	done

test-0.35.0: override VLLM = 0.35.0
test-0.35.0: $(TOOLS) ## that sealed series; test-full adds its image and upstream's tests
	$(TESTBED) run pytest -q -m '$(MARKS)' tests/sealed @tests/sealed/from_newest.txt \
		$(if $(MARKS),,tests/any_release)
	$(BIN)/pytest -q -k 'not pinned' tests/series/test_series.py tests/series/test_sealed.py \
		$(if $(MARKS),,-m 'not slow' tests/series/test_for_upstream.py tests/upstream tests/packaging/test_image.py)
	$(if $(MARKS),,$(BIN)/pytest -q tests/series/test_for_upstream.py -k 'tree_imports and alone')
	$(TESTBED) pin

test-0.10.2: override VLLM = 0.10.2
test-0.10.2: $(TOOLS) ## that sealed series; test-full adds its image and upstream's tests
	$(TESTBED) run pytest -q -m '$(MARKS)' tests/vllm_0_10 tests/any_release
	$(BIN)/pytest -q -m '$(MARKS)' -k 'not pinned' tests/series \
		$(if $(MARKS),,tests/upstream tests/packaging/test_image.py)
	$(TESTBED) pin

bench: $(TOOLS) ## measure against stock and peers; BENCH='transfer store' picks some, RESUME=1 goes on
	$(if $(BENCH),,$(TESTBED) run env VLLM_LOGGING_LEVEL=ERROR python -m benchmarks.grouping)
	$(BIN)/python -m benchmarks $(if $(RESUME),--resume) $(BENCH)

families: $(TOOLS) ## run every model family, and rewrite its table in docs/support.md
	$(TESTBED) run python -m testbed.families

census: $(TOOLS) ## try every architecture that has stages, and rewrite docs/models.md; it resumes
	$(TESTBED) run python -m testbed.families.census $(ONLY)

testbed: $(TOOLS) ## run CMD='...' against the patched vLLM
	$(TESTBED) run $(CMD)

edit: $(TOOLS) ## lay the series out as git commits in work/
	$(BIN)/python -m stagewise edit "$$($(TESTBED) source)" '$(WORK)'

export: $(TOOLS) ## write those commits back to patches/ and overlay/
	$(BIN)/python -m stagewise export '$(WORK)'
	STAGEWISE_VLLM=$(NEWEST) $(TESTBED) index

release: $(TOOLS) ## write the pins, requirements and check's lists for VLLM=NEW_VERSION
	$(TESTBED) release

lock: $(TOOLS) ## compile requirements/*.in
	STAGEWISE_VLLM=$(NEWEST) $(TESTBED) lock
	STAGEWISE_VLLM=0.10.2 $(TESTBED) lock
