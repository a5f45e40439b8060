#!/bin/sh
# Runs the kernel tests on a build with AddressSanitizer and UndefinedBehaviorSanitizer. Needs gcc.
set -eu
cd "$(dirname "$0")/.."
PATH="$PWD/.venv/bin:$PATH"
cmake -S . -B build/sanitize -G Ninja --log-level=WARNING -DECHOIC_SANITIZE=ON \
  -DCMAKE_CXX_COMPILER=g++ -DPython_EXECUTABLE="$(command -v python)" \
  -Dnanobind_DIR="$(python -m nanobind --cmake_dir)"
cmake --build build/sanitize
# Python itself is not instrumented, and keeps some memory until it exits.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 \
  pytest tests/kernels --capture=sys --native "$(ls build/sanitize/_native*.so)" "$@"
