PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
# pip compiles no bytecode here, since most of it is never imported; each first import does.
unexport PYTHONDONTWRITEBYTECODE

PACKAGES := cli custom_ops export models runtime server
NATIVE := $(shell find custom_ops/csrc cmake -type f -not -name '*.pyc' -not -name '*.mk') CMakeLists.txt
C_SOURCES := $(shell find benchmarks custom_ops/csrc examples/c examples/chat/c examples/cpp tests -regex '.*\.\(c\|h\|hpp\|cc\|cpp\|cu\|cuh\)')

.PHONY: setup demo test lint typecheck pytest sanitize embedded backends format
.PHONY: clients examples dist distcheck
.PHONY: fuzz sanitize-threads oldest-nvcc oldest-packages

setup: .venv/installed

demo: setup
	$(BIN)/python examples/demo.py

# Side by side, because installing and type-checking each use one core.
test:
	@$(MAKE) --no-print-directory --jobs --output-sync lint typecheck pytest sanitize embedded

.venv/tools:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet scikit-build-core py-rattler cmake ninja
	touch $@

# With no GPU to run them, the CUDA kernels are compiled for one architecture, in half the time.
ifeq ($(shell command -v nvidia-smi),)
.venv/installed: export SSMRT_CUDA_CODE ?= arch=compute_90a,code=sm_90a
endif

# The checks are kept clean against this torch; the package itself takes 2.11 and later.
.venv/installed: .venv/tools pyproject.toml $(NATIVE)
	@echo "Installing ssmrt and building its kernels; the first time takes a few minutes."
	$(BIN)/pip install --quiet --no-compile --no-build-isolation torch==2.13.0 --editable '.[dev]'
	$(BIN)/python -c "import ssmrt.cli.main, ssmrt.export, ssmrt.server"
	touch $@

lint: setup build/typing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=build/typing $(BIN)/lint-imports
	$(BIN)/python cmake/check_includes.py custom_ops/csrc
	@$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)

typecheck: setup build/typing
	MYPYPATH=build/typing $(BIN)/mypy -p ssmrt

pytest: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

# The build gives way to the one in `setup`, for which all the other checks wait.
sanitize: .venv/tools
	cmake -S . -B build/sanitize -G Ninja -DSSMRT_SANITIZE=ON -DSSMRT_TESTS=ON -DSSMRT_CUDA=OFF
	nice -n 19 cmake --build build/sanitize
	ctest --test-dir build/sanitize --parallel 2 --output-on-failure

# Many more cases than `make test` runs, from a new seed each time.
FUZZ_CASES ?= 30000
FUZZ_SEED ?= $(shell date +%s)000000
fuzz: setup sanitize
	build/sanitize/fuzz cache $(FUZZ_SEED) $(FUZZ_CASES)
	for level in scalar avx2 avx512; do \
	  SSMRT_SIMD=$$level build/sanitize/fuzz ops $(FUZZ_SEED) $(FUZZ_CASES) || exit; \
	done
	OMP_NUM_THREADS=1 $(BIN)/pytest -q tests/fuzz --hypothesis-profile long

# C and C++ programs on the CMake package, and the C API's misuse under the sanitizers.
embedded: setup sanitize
	$(BIN)/pytest -q -m slow -k "not sanitize-threads" tests/runtime/embedded

sanitize-threads: setup
	cmake -S . -B build/sanitize-threads -G Ninja -DSSMRT_CUDA=OFF -DCMAKE_BUILD_TYPE=Debug \
	  -DCMAKE_CXX_FLAGS=-fsanitize=thread
	cmake --build build/sanitize-threads
	$(BIN)/pytest -q -m slow -k sanitize-threads tests/runtime/embedded

# The function bodies and whole models on OpenVINO, and on WebAssembly and WebGPU in Chromium.
backends: setup
	$(BIN)/pip install --quiet --upgrade --no-deps --target build/openvino onnxruntime-openvino
	npm install --prefix examples/browser
	PYTHONPATH=build/openvino $(BIN)/pytest -q -m slow tests/custom_ops/test_other_providers.py \
	  tests/runtime/test_openvino.py tests/examples/test_browser*.py

# LangChain, LiteLLM, pydantic-ai and the Vercel AI SDK, apart from our packages, which they would pin.
clients: setup
	$(PYTHON) -m venv build/clients
	build/clients/bin/pip install --quiet --upgrade -r tests/server/agents/clients/requirements.txt
	cp tests/server/agents/clients/package.json build/clients
	npm install --prefix build/clients
	$(BIN)/pytest -q -m slow tests/server/agents

# The programs in C, C# and Node, each against Python's results.
examples: setup build/dotnet/installed
	npm install --prefix examples/chat/node
	$(BIN)/pytest -q -m "slow or not slow" -k "not sanitize" tests/examples/test_chat.py tests/runtime/embedded

build/dotnet/installed: | .venv/tools
	$(BIN)/python cmake/fetch_toolchain.py dotnet $(@D)
	touch $@

# An sdist, and from it a wheel for any Linux with glibc 2.28, whose libstdc++ is too old to share.
MACHINE := $(shell uname -m)
WHEEL_CXX := $(CURDIR)/build/dist-tools/gcc/bin/$(MACHINE)-conda-linux-gnu-g++
dist: export PATH := $(CURDIR)/build/dist-tools/bin:$(PATH)
dist: build/dist-tools/installed
	rm -rf dist/*.* build/dist
	CXX="$(WHEEL_CXX)" CUDAHOSTCXX="$(WHEEL_CXX)" LDFLAGS="-static-libstdc++ -Wl,-z,defs" \
	  pyproject-build --outdir build/dist
	auditwheel repair --plat manylinux_2_28_$(MACHINE) --only-plat --wheel-dir dist build/dist/*.whl
	mv build/dist/*.tar.gz dist

# Installs the wheel, the sdist and the last commit outside the checkout, and uses each.
distcheck: setup dist
	$(BIN)/pytest -v -m slow tests/install

build/dist-tools/installed: cmake/fetch_toolchain.py
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet auditwheel build patchelf py-rattler
	$(@D)/bin/python cmake/fetch_toolchain.py manylinux $(@D)/gcc
	touch $@

# The main job on the lowest version of each dependency that pyproject.toml allows.
oldest-packages: setup
	$(BIN)/pytest -v -m slow tests/install/test_oldest_packages.py

# The library for sm_80 and sm_90a, from the oldest nvcc that we support. It needs no GPU.
OLDEST_NVCC := $(CURDIR)/build/oldest-nvcc/toolchain/bin
oldest-nvcc: build/oldest-nvcc/toolchain/installed
	CUDACXX=$(OLDEST_NVCC)/nvcc CUDAHOSTCXX=$(OLDEST_NVCC)/$(MACHINE)-conda-linux-gnu-g++ \
	  CXX=$(OLDEST_NVCC)/$(MACHINE)-conda-linux-gnu-g++ SSMRT_CUDA_CODE= \
	  cmake -S . -B build/oldest-nvcc/library -G Ninja -DSSMRT_CUDA=ON
	cmake --build build/oldest-nvcc/library

build/oldest-nvcc/toolchain/installed: cmake/fetch_toolchain.py | .venv/tools
	$(BIN)/python cmake/fetch_toolchain.py oldest-nvcc $(@D)
	touch $@

include cmake/cross.mk

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(C_SOURCES)

# The folders as they are installed, for the tools that read the source without importing it.
build/typing:
	mkdir -p $@/ssmrt
	for name in $(PACKAGES); do ln -s ../../../$$name $@/ssmrt/$$name; done
