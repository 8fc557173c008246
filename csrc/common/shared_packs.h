// An array of packs in shared memory that neighbouring lanes can access with no bank conflict.
#pragma once

#include "common/cuda.h"

namespace fastdet {

// The sums of eight half-precision channels take 32 bytes, so each 16 bytes of a pack lie in an array of their own.
template <class T, int N, int Count>
class SharedPacks {
 public:
  __device__ __forceinline__ Pack<T, N> load(int index) const {
    Pack<T, N> pack;
#pragma unroll
    for (int part = 0; part < N / kPart; ++part) {
      const Pack<T> values = parts_[part][index];
#pragma unroll
      for (int i = 0; i < kPart; ++i) pack[part * kPart + i] = values[i];
    }
    return pack;
  }

  __device__ __forceinline__ void store(int index, const Pack<T, N>& pack) {
#pragma unroll
    for (int part = 0; part < N / kPart; ++part) {
      Pack<T> values;
#pragma unroll
      for (int i = 0; i < kPart; ++i) values[i] = pack[part * kPart + i];
      parts_[part][index] = values;
    }
  }

 private:
  static constexpr int kPart = 16 / sizeof(T);
  static_assert(N % kPart == 0);

  Pack<T> parts_[N / kPart][Count];
};

}  // namespace fastdet
