// Parsed once for each build, and then included ahead of every source. For most files that halves the compile.
#include <torch/csrc/stable/c/shim.h>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include <algorithm>
#include <atomic>
#include <cmath>
#include <functional>
#include <mutex>
#include <numeric>
#include <vector>

#include "common/scalar.h"
