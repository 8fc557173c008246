// What an op's cuda.cu is written with.
#pragma once

#include <cstring>

#include "common/launch.h"
#include "common/scalar.h"

namespace fastdet {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kFullWarp = 0xffffffffu;
inline constexpr int64_t kMaxGridX = 0x7fffffff;
inline constexpr int64_t kMaxGridYZ = 65535;

// The x size of a grid that covers `count` items.
inline unsigned blocks_for(int64_t count, int64_t per_block) {
  const int64_t blocks = ceil_div(count, per_block);
  FASTDET_CHECK(blocks <= kMaxGridX, "the input is too large for one CUDA launch: it needs ", blocks, " blocks");
  return static_cast<unsigned>(blocks);
}

// N neighbouring values that move in one access. Their address must be a multiple of their size, up to 16 bytes.
template <class T, int N = 16 / sizeof(T)>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];
  __device__ __forceinline__ T& operator[](int i) { return values[i]; }
  __device__ __forceinline__ const T& operator[](int i) const { return values[i]; }
};

template <int N, class T>
__device__ __forceinline__ Pack<T, N> load_pack(const T* source) {
  return *reinterpret_cast<const Pack<T, N>*>(source);
}

// As `load_pack`, but through the read-only cache, for values that several threads read. Pascal keeps only such loads
// in L1. A pack of more than 16 bytes takes several accesses. A 4-byte pack is loaded as a `Word32`, which can change
// the instructions that nvcc chooses around the load, but not the values.
template <int N, class Word32 = float, class T>
__device__ __forceinline__ Pack<T, N> load_read_only(const T* source) {
  constexpr int kBytes = sizeof(Pack<T, N>);
  Pack<T, N> pack;
  if constexpr (kBytes > 16) {
    const Pack<T, N / 2> halves[] = {load_read_only<N / 2>(source), load_read_only<N / 2>(source + N / 2)};
    std::memcpy(static_cast<void*>(&pack), halves, kBytes);
  } else {
    using Short = std::conditional_t<kBytes == 2, unsigned short, Word32>;
    using Long = std::conditional_t<kBytes == 8, unsigned long long, uint4>;
    const auto bits = __ldg(reinterpret_cast<const std::conditional_t<kBytes <= 4, Short, Long>*>(source));
    std::memcpy(static_cast<void*>(&pack), &bits, kBytes);
  }
  return pack;
}

template <int N, class T>
__device__ __forceinline__ void store_pack(T* target, const Pack<T, N>& pack) {
  *reinterpret_cast<Pack<T, N>*>(target) = pack;
}

// Every lane gets the result. The order of combination is fixed, so float sums repeat bit for bit.
template <class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kFullWarp, value, distance));
  }
  return value;
}

template <class T>
__device__ __forceinline__ T warp_sum(T value) {
  return warp_reduce(value, [](T a, T b) { return a + b; });
}

}  // namespace fastdet
