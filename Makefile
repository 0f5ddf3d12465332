# Needs a C and a C++ compiler, zlib's headers and Python 3.10+. Each target installs the rest of
# what it needs into $(VENV).

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
WERROR ?= OFF
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# More would help little: the tests of one folder share their recordings, and so a process.
TEST_JOBS ?= 2
PYTEST_ARGS ?=
BENCH_ARGS ?=
ACCURACY_ARGS ?=
VERDICTS_ARGS ?=
ROUNDING_ARGS ?=
GPU_CHECK_ARGS ?=
FUZZ_SECONDS ?= 60
CLANG ?= clang

# Before PATH changes: gpu-check runs offline, in the environment that is already there.
own_python := $(shell command -v $(PYTHON))
export PATH := $(abspath $(BUILD)):$(abspath $(VENV))/bin:$(PATH)
# Not exported, so that pip never mistakes the build tree for an installed package.
with_package = PYTHONPATH="$(abspath $(BUILD))/python$${PYTHONPATH:+:$$PYTHONPATH}"
tools = $(VENV)/bin

needs_build = cmake ninja
needs_torch = torch numpy
needs_test = pytest pytest-xdist hypothesis playwright viztracer safetensors transformers accelerate build scikit-build-core 'pip>=22.3' \
             nvidia-cuda-nvrtc
needs_stacks = deepspeed lightning peft trl megatron-core setuptools torchtitan triton
# A second transformers, which test-stacks compares with the first. It is kept in a folder of its own.
needs_old = transformers==4.45.2 tokenizers==0.20.3 huggingface_hub==0.36.0 accelerate==1.0.1 requests urllib3 \
            charset_normalizer certifi idna
# SGLang needs a third, and gets a folder too. Its own requirements are CUDA's, so it is installed without them.
needs_sglang = transformers==4.57.1 IPython aiohttp einops fastapi gguf loguru msgspec nvidia-ml-py openai==2.6.1 \
               openai-harmony==0.0.4 orjson partial_json_parser pillow prometheus-client psutil pybase64 \
               python-multipart pyzmq sentencepiece setproctitle uvicorn uvloop
sglang_itself = sglang==0.5.9 compressed-tensors==0.13.0 xgrammar==0.1.27
# The benchmark's rival, in a folder of its own too. Its own switches leave out what needs CUDA.
needs_opguard = opguard==0.1.0 astor==0.8.1 libcst==1.10.0 orjson==3.13.0 pyyaml
needs_lint = clang-format clang-tidy mypy ruff

c_files = $(shell find include src tests examples python $(wildcard bench) \
                       -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build demo test test-c test-threads test-python test-stacks gpu-check fuzz bench accuracy lint format clean
# Two pips must not write to one environment at once. Compiling is parallel all the same.
.NOTPARALLEL:

# $(call compile,FOLDER,OPTIONS,TARGETS)
define compile
@$(tools)/cmake -S . -B $(1) -G Ninja --log-level=WARNING -DFIRSTDIFF_WERROR=$(WERROR) $(2) >/dev/null
@$(tools)/cmake --build $(1) --parallel $(JOBS) $(if $(3),--target $(3))
endef

build: $(VENV)/has-build
	$(call compile,$(BUILD),-DFIRSTDIFF_TESTS=OFF)

demo: build $(VENV)/has-torch
	@$(BUILD)/firstdiff demo --python $(tools)/python

test: test-c test-threads test-python

test-c: $(VENV)/has-build
	$(call compile,$(BUILD)/sanitize,-DFIRSTDIFF_SANITIZE=ON -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS_DEBUG=-Og)
	$(tools)/ctest --test-dir $(BUILD)/sanitize --parallel $(JOBS) --output-on-failure --no-tests=error

# The tests that start threads. ThreadSanitizer cannot run where addresses are too random.
threaded_tests = test_record_recorder test_gpu_recorder test_fingerprint_layout test_diff_ranks test_spill
test-threads: $(VENV)/has-build
	$(call compile,$(BUILD)/threads,-DFIRSTDIFF_SANITIZE_THREADS=ON -DCMAKE_BUILD_TYPE=Debug,$(threaded_tests))
	$$(setarch -R true 2>/dev/null && echo setarch -R) $(tools)/ctest --test-dir $(BUILD)/threads \
	    --parallel $(JOBS) --output-on-failure --no-tests=error -R "$$(echo $(threaded_tests) | tr ' ' '|')"

test-python: build $(VENV)/has-torch $(VENV)/has-test
	$(with_package) $(tools)/python -m pytest --numprocesses $(TEST_JOBS) --dist loadgroup $(PYTEST_ARGS)

test-stacks: build $(VENV)/has-torch $(VENV)/has-test $(VENV)/has-stacks $(VENV)/has-old $(VENV)/has-sglang
	OLD_TRANSFORMERS=$(abspath $(VENV))/old SGLANG=$(abspath $(VENV))/sglang \
	    $(with_package) $(tools)/python -m pytest -m stacks $(PYTEST_ARGS)

gpu-check:
	@python='$(own_python)'; \
	if ! "$$python" -c 'import pytest, torch' 2>/dev/null; then \
	    $(MAKE) --no-print-directory $(addprefix $(VENV)/has-,build torch test) || exit; \
	    python=$(tools)/python; \
	fi; \
	"$$python" tests/gpu/check.py --build $(BUILD)/gpu-check --jobs $(JOBS) $(if $(ZLIB),--zlib '$(ZLIB)') $(GPU_CHECK_ARGS)

fuzz: $(VENV)/has-build
	@command -v $(CLANG) >/dev/null || \
	    { echo "make fuzz needs clang and its libFuzzer: install clang and libclang-rt-dev" >&2; exit 1; }
	$(call compile,$(BUILD)/fuzz,-DCMAKE_C_COMPILER=$(CLANG) -DFIRSTDIFF_FUZZ=ON -DFIRSTDIFF_SANITIZE=ON \
	    -DFIRSTDIFF_TESTS=OFF -DCMAKE_BUILD_TYPE=RelWithDebInfo)
	tests/fuzz/run $(BUILD)/fuzz $(FUZZ_SECONDS)

bench: build $(VENV)/has-torch $(VENV)/has-test $(VENV)/has-opguard
	@$(tools)/cmake --build $(BUILD) --target bench_replay
	OPGUARD_FOLDER=$(abspath $(VENV))/opguard $(with_package) $(tools)/python bench/run.py $(BENCH_ARGS)

accuracy: build $(VENV)/has-torch $(VENV)/has-test
	$(with_package) $(tools)/python bench/verdicts.py $(VERDICTS_ARGS)
	$(with_package) $(tools)/python bench/accuracy.py $(ACCURACY_ARGS)
	$(with_package) $(tools)/python bench/rounding.py $(ROUNDING_ARGS)
	$(with_package) $(tools)/python bench/audit.py
	$(with_package) $(tools)/python bench/spikes.py

lint: build $(VENV)/has-torch $(VENV)/has-lint
	@$(tools)/clang-format --dry-run --Werror $(c_files)
	$(tools)/python cmake/check_includes.py
	$(tools)/ruff check .
	$(tools)/ruff format --check .
	$(tools)/mypy python/firstdiff cmake $(wildcard bench)
	$(with_package) $(tools)/python cmake/tidy.py --build $(BUILD) --jobs $(JOBS)

format: $(VENV)/has-lint
	@$(tools)/clang-format -i $(c_files)
	$(tools)/ruff check --quiet --select I --fix .
	$(tools)/ruff format .

clean:
	rm -rf $(BUILD)

$(VENV)/has-pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
	    { echo "firstdiff needs Python 3.10 or later; name one, as in: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/has-old: Makefile | $(VENV)/has-pip
	$(tools)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/old $(needs_old)
	@touch $@

$(VENV)/has-sglang: Makefile | $(VENV)/has-pip
	$(tools)/python -m pip install --quiet --upgrade --target $(VENV)/sglang $(needs_sglang)
	$(tools)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/sglang $(sglang_itself)
	@touch $@

$(VENV)/has-opguard: Makefile | $(VENV)/has-pip
	OPGUARD_TRACING_BUILD=0 OPGUARD_CALLSITE_TRACER=0 \
	    $(tools)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/opguard $(needs_opguard)
	@touch $@

$(addprefix $(VENV)/has-,build torch test stacks lint): $(VENV)/has-%: constraints.txt Makefile | $(VENV)/has-pip
	$(tools)/python -m pip install --quiet --constraint constraints.txt $(needs_$*)
	@touch $@
