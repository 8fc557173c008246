// The innermost step of a matrix product on the CPU, for kernels that fuse one with other work.
#pragma once

#include "common/simd.h"

namespace fastdet::simd {

// sums[r][v] += Σ_k a[r × a_row + k × a_step] × (vector v of b + k × b_step), in the order of k.
// The sums stay in registers if Rows × Vectors + Vectors + 1 ≤ kRegisters: 6 × 2 or 4 × 3 fills AVX2.
template <int Rows, int Vectors, class T>
FASTDET_INLINE void multiply_tile(const T* a, int64_t a_row, int64_t a_step, const T* b, int64_t b_step, int64_t depth,
                                  Vec<T> (&sums)[Rows][Vectors]) {
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, a += a_step, b += b_step) {
    Vec<T> right[Vectors];
#pragma GCC unroll 16
    for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * lanes<T>);
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      const Vec<T> left = broadcast(a[r * a_row]);
#pragma GCC unroll 16
      for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(left, right[v], sums[r][v]);
    }
  }
}

}  // namespace fastdet::simd
