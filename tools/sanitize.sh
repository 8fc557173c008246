#!/usr/bin/env bash
# Runs the op tests on the CPU kernels and the emulated CUDA kernels under AddressSanitizer and UBSan.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
# Compiled first, so that the compiler does not run under the preloaded sanitizer.
python -c 'from tests import builds; builds.prepare("cpu-sanitized", "emulated-sanitized")'
# Python is not built with the sanitizer, so its library must load first, and libstdc++ with it for exceptions.
LD_PRELOAD="$(${CXX:-c++} -print-file-name=libasan.so) $(${CXX:-c++} -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0 \
  pytest --capture=sys --backends cpu-sanitized,emulated-sanitized "${@:-tests/ops}"
