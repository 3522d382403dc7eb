# The wheels for aarch64 and Windows, built on x86-64 Linux, and their tests under qemu and Wine.
# The Makefile includes this, and docs/installing.md lists the Debian packages that it needs.

.PHONY: test-arm dist-arm distcheck-arm dist-windows test-windows

CROSS_WHEEL := $(BIN)/pip wheel --quiet --no-deps --no-build-isolation . \
  --config-settings cmake.define.SSMRT_CUDA=OFF
# pip would choose the dependencies by this machine's environment markers, and uv does not.
CROSS_INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --python-version 3.11 \
  --only-binary :all: --reinstall-package ssmrt

.venv/cross-tools: .venv/tools
	$(BIN)/pip install --quiet auditwheel patchelf uv
	touch $@

build/cross/%/installed: cmake/fetch_toolchain.py | .venv/tools
	$(BIN)/python cmake/fetch_toolchain.py $* $(@D)
	touch $@

# The NEON kernels.
test-arm: .venv/tools
	cmake -S . -B build/arm -G Ninja -DSSMRT_TESTS=ON -DSSMRT_CUDA=OFF --toolchain cmake/aarch64.cmake
	cmake --build build/arm
	ctest --test-dir build/arm --output-on-failure

dist-arm: export CXX := $(CURDIR)/build/cross/manylinux-aarch64/bin/aarch64-conda-linux-gnu-g++
dist-arm: .venv/cross-tools build/cross/manylinux-aarch64/installed
	rm -rf dist/arm build/arm-wheel/*.whl
	_PYTHON_HOST_PLATFORM=linux-aarch64 LDFLAGS="-static-libstdc++ -Wl,-z,defs" $(CROSS_WHEEL) \
	  --wheel-dir build/arm-wheel --config-settings build-dir=build/arm-wheel \
	  --config-settings "cmake.args=-DCMAKE_SYSTEM_NAME=Linux;-DCMAKE_SYSTEM_PROCESSOR=aarch64"
	auditwheel repair --plat auto --only-plat --wheel-dir dist/arm build/arm-wheel/*.whl

# llguidance's wheels need glibc 2.31. Bytecode is compiled here, as that takes minutes under qemu.
distcheck-arm: setup dist-arm build/cross/python-aarch64/installed
	$(CROSS_INSTALL) --python-platform aarch64-manylinux_2_31 --compile-bytecode \
	  --target build/cross/python-aarch64/lib/python3.11/site-packages \
	  torch==2.13.0 "$$(echo dist/arm/*.whl)[export]" hypothesis pytest
	$(BIN)/pytest -v -m slow tests/install/test_aarch64.py

dist-windows: .venv/tools
	rm -rf dist/windows
	_PYTHON_HOST_PLATFORM=win-amd64 $(CROSS_WHEEL) \
	  --wheel-dir dist/windows --config-settings build-dir=build/windows/library \
	  --config-settings cmake.toolchain-file=$(CURDIR)/cmake/windows.cmake

# Wine would offer to download Mono and Gecko.
test-windows: export WINEDLLOVERRIDES := mscoree,mshtml=
test-windows: export WINEPREFIX := $(CURDIR)/build/windows/wine
test-windows: export WINEDEBUG := -all
test-windows: setup .venv/cross-tools build/typing dist-windows build/cross/python-windows/installed
	MYPYPATH=build/typing $(BIN)/mypy -p ssmrt --platform win32 --cache-dir build/windows/mypy
	cmake build/windows/library -DSSMRT_TESTS=ON
	cmake --build build/windows/library
	wineboot --init
	ctest --test-dir build/windows/library --output-on-failure
	$(CROSS_INSTALL) --python-platform x86_64-pc-windows-msvc \
	  --target build/cross/python-windows/Lib/site-packages \
	  torch==2.13.0 "$$(echo dist/windows/*.whl)[export]" hypothesis openai pytest
	x86_64-w64-mingw32-gcc -shared tests/install/bcryptprimitives.c \
	  -o build/cross/python-windows/bcryptprimitives.dll
	$(BIN)/pytest -v -m slow tests/install/test_windows.py
