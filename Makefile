# Each target installs what it needs into .deps/ and builds into build/.
DEPS := $(CURDIR)/.deps
BUILD_ENV := $(DEPS)/build
BUILD_DIR := build
OPTIMIZE := -O2 -DNDEBUG
CHECK_ENV := $(DEPS)/check
JOBS ?= $(shell nproc)
CUDA ?= AUTO
FUZZ_SECONDS ?= 600
# What `make wheel` builds for. An empty TORCH means the version in cmake/wheel_backend.py.
PYTHON ?= python3
TORCH ?=
export PATH := $(BUILD_ENV)/bin:$(PATH)

CONFIGURE := cmake -G Ninja -S . --log-level=WARNING -DCMAKE_PREFIX_PATH=$(BUILD_ENV) \
  -DCMAKE_C_COMPILER=$(BUILD_ENV)/bin/clang -DCMAKE_CXX_COMPILER=$(BUILD_ENV)/bin/clang++ \
  -DCMAKE_LINKER_TYPE=MOLD -DCMAKE_CXX_FLAGS_RELEASE="$(OPTIMIZE)" \
  -DCMAKE_COMPILE_WARNING_AS_ERROR=ON -DTORCHSMASH_TESTS=ON -DTORCHSMASH_CUDA=$(CUDA)
BUILD := cmake --build $(BUILD_DIR) --parallel $(JOBS)
PYTEST := TORCHSMASH_BIN=$(CURDIR)/$(BUILD_DIR)/bin $(CHECK_ENV)/bin/python -m pytest
SANITIZED := $(MAKE) BUILD_DIR=build-sanitized OPTIMIZE=-O1 CUDA=OFF OPTIONS=-DTORCHSMASH_SANITIZE=ON
WHEEL_TORCH := $(DEPS)/wheel/lib/python3.13/site-packages/torch
LATEST := $(MAKE) BUILD_ENV=$(DEPS)/wheel BUILD_DIR=build-latest CUDA=OFF \
  OPTIONS="-DTorch_ROOT=$(WHEEL_TORCH) -DTORCH_CUDA_ARCH_LIST=8.0 -DCMAKE_CUDA_FLAGS=-allow-unsupported-compiler"
BENCHMARKS ?= $(addsuffix _benchmark,layer model memory pruning checkpoint solver)
SOURCES = $(shell find benchmarks cmake examples kernels tests torchsmash -name '*.h' -o -name '*.cpp' \
  -o -name '*.cu')

# A clean build takes this long on a 2 GHz Xeon.
PROGRAM_CPU_MINUTES := 15
EVERYTHING_CPU_MINUTES := 35
minutes = about $$(( $(1) / $(JOBS) + 1 )) minutes with $(JOBS) jobs, if nothing is built yet

.PHONY: all demo package wheel with-python everything test test-cpp test-oldest test-latest test-wheel test-sanitized test-neon \
  test-x86 fuzz lint format bench bench-more bench-programs with-benchmarks cuda-counts gpu-kit clean

all: build/build.ninja
	@echo "== Compiling the libraries and the program: $(call minutes,$(PROGRAM_CPU_MINUTES))"
	$(BUILD) --target torchsmash_cli

demo: all
	$(BUILD) --target demo
	@echo "== Downloading, compressing and measuring a small model: about two minutes"
	build/bin/demo build/demo.safetensors

package: all
	cpack --config build/CPackConfig.cmake -B build

wheel:
	TORCHSMASH_TORCH=$(TORCH) $(PYTHON) -m pip wheel --no-deps --wheel-dir dist .

everything: $(BUILD_DIR)/build.ninja
	@echo "== Compiling everything, with the tests: $(call minutes,$(EVERYTHING_CPU_MINUTES))"
	$(BUILD)

test-cpp: everything
	ctest --test-dir $(BUILD_DIR) --output-on-failure --parallel $(JOBS)

# An OpenMP thread that waits by spinning would take a core from another test.
test: $(if $(filter build,$(BUILD_DIR)),with-python) $(CHECK_ENV)/.ready
	$(MAKE) test-cpp
	OMP_WAIT_POLICY=passive $(PYTEST) --numprocesses $(JOBS) --maxprocesses 2 --dist loadfile $(TESTS)

test-oldest:
	TORCHSMASH_PYTHON=$(DEPS)/oldest/bin/python \
	  $(MAKE) BUILD_ENV=$(DEPS)/oldest BUILD_DIR=build-oldest test

# That PyTorch cannot write TorchScript, so the usual Python runs the tests first. The wheel's CMake
# files try out nvcc with our Clang, which is newer than nvcc knows.
test-latest:
	TORCHSMASH_PYTHON=$(DEPS)/wheel/bin/python \
	  $(LATEST) TESTS="-k 'not test_install and not loading_our_library' $(TESTS)" test
	TORCHSMASH_BIN=$(CURDIR)/build-latest/bin $(DEPS)/wheel/bin/python -m pytest tests/oracle/test_pt2.py

# Builds the last commit, as a project that fetches it would.
test-wheel: build/build.ninja $(CHECK_ENV)/.ready $(DEPS)/wheel/.ready
	TORCHSMASH_FETCH_PREFIXES="$(WHEEL_TORCH);$(DEPS)/wheel" \
	  $(PYTEST) tests/oracle/test_install.py -k fetches

# A project that links the sanitized libraries, or a Python that loads them, would need the same flags.
test-sanitized: export LSAN_OPTIONS := suppressions=$(CURDIR)/tests/leaks.txt:print_suppressions=0
test-sanitized:
	$(SANITIZED) TESTS="-k 'not test_install and not loading_our_library' $(TESTS)" test

fuzz:
	$(SANITIZED) everything
	ls tests/fuzz/seeds | xargs -P $(JOBS) -n 1 tests/fuzz/run.sh build-sanitized $(FUZZ_SECONDS)

test-neon: $(BUILD_ENV)/.ready $(DEPS)/neon/.ready
	tests/kernels/check_neon.sh $(DEPS)/neon $(BUILD_ENV)/include build/neon

test-x86: build/build.ninja
	$(BUILD) --target kernel_tests
	tests/kernels/check_x86.sh build/bin/kernel_tests build/x86

bench: with-benchmarks $(DEPS)/bench/.ready $(DEPS)/llama.cpp/.ready
	$(BUILD) --target contender program_contender torchsmash_cli
	$(DEPS)/bench/bin/python -m pip uninstall --quiet --yes openvino-telemetry
	$(DEPS)/bench/bin/python benchmarks/speed.py $(ONLY)

bench-more: with-benchmarks
	$(BUILD) --target $(BENCHMARKS) batcher_benchmark script_benchmark
	@set -e; for name in $(BENCHMARKS); do build/bin/$$name; done

bench-programs: export TORCHSMASH_BIN := $(CURDIR)/build-latest/bin
bench-programs:
	$(LATEST) build-latest/build.ninja
	$(DEPS)/wheel/bin/cmake --build build-latest --parallel $(JOBS) --target torchsmash_cli program_contender
	$(DEPS)/wheel/bin/python benchmarks/programs.py build-latest/programs
	$(DEPS)/wheel/bin/python benchmarks/programs.py build-latest/programs --speed
	for kind in vision text depth; do $(DEPS)/wheel/bin/python benchmarks/program_coverage.py $$kind || exit; done

# clang-tidy reads the build's precompiled header, which halves its time.
lint: with-benchmarks with-python $(CHECK_ENV)/.ready
	$(CHECK_ENV)/bin/ruff check
	$(CHECK_ENV)/bin/ruff format --check
	$(CHECK_ENV)/bin/mypy
	@$(CHECK_ENV)/bin/clang-format --dry-run --Werror $(SOURCES)
	$(BUILD)
	$(CHECK_ENV)/bin/python cmake/tidy.py build --jobs $(JOBS)

with-python: build/build.ninja $(CHECK_ENV)/.ready
	$(CONFIGURE) -B build -DTORCHSMASH_PYTHON=ON -DPython_EXECUTABLE=$(CHECK_ENV)/bin/python

with-benchmarks: build/build.ninja $(DEPS)/ggml/.ready
	$(CONFIGURE) -B build -DTORCHSMASH_BENCHMARKS=ON -Dggml_ROOT=$(DEPS)/ggml

cuda-counts: build/build.ninja $(CHECK_ENV)/.ready
	$(BUILD) --target torchsmash_cuda_kernels
	$(CHECK_ENV)/bin/python benchmarks/cuda_counts.py build/lib/libtorchsmash_cuda_kernels.a

gpu-kit: $(BUILD_ENV)/.ready
	cmake/gpu_kit.sh $(BUILD_ENV) $(DEPS)/gpu-kit

format: $(CHECK_ENV)/.ready
	@$(CHECK_ENV)/bin/clang-format -i $(SOURCES)
	$(CHECK_ENV)/bin/ruff format

clean:
	rm -rf dist build build-package build-oldest build-latest build-sanitized

$(BUILD_DIR)/build.ninja: $(BUILD_ENV)/.ready
	$(CONFIGURE) -B $(BUILD_DIR) $(OPTIONS)

$(patsubst %,$(DEPS)/%/.ready,build oldest wheel): cmake/environments/tools.txt
$(patsubst %,$(DEPS)/%/.ready,build oldest wheel check bench neon package): \
  $(DEPS)/%/.ready: cmake/environments/%.txt
	@echo "== Installing the packages for '$*' into .deps/: a few minutes, once"
	cmake/environments/create.sh cmake/environments/$*.txt $(@D)
	touch $@

$(DEPS)/ggml/.ready: benchmarks/build_ggml.sh | $(BUILD_ENV)/.ready $(CHECK_ENV)/.ready
	CC=gcc CXX=g++ $< $(CHECK_ENV)/bin/python $(@D)
	touch $@

$(DEPS)/llama.cpp/.ready: benchmarks/build_llama_cpp.sh | $(BUILD_ENV)/.ready $(CHECK_ENV)/.ready
	CC=gcc CXX=g++ $< $(CHECK_ENV)/bin/python $(@D)
	touch $@
