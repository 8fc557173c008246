// The part of CUDA C++ that fastdet's kernels use. Float atomics and `__shared__` are missing on purpose.
#pragma once

#include <math.h>

#include <bit>
#include <cstring>
#include <type_traits>

#include "emulator.h"

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)

#define __syncthreads() static_cast<void>(emulator::block_barrier(__LINE__, false))
#define __syncthreads_count(vote) emulator::block_barrier(__LINE__, vote)
#define __syncthreads_or(vote) (emulator::block_barrier(__LINE__, vote) != 0)
#define __syncthreads_and(vote) (emulator::block_barrier(__LINE__, !(vote)) == 0)
#define __syncwarp() static_cast<void>(emulator::warp_exchange(__LINE__, 0xffffffffu, 0))
#define __ballot_sync(mask, vote) emulator::ballot(__LINE__, mask, vote)
#define __any_sync(mask, vote) (emulator::ballot(__LINE__, mask, vote) != 0)
#define __all_sync(mask, vote) (emulator::ballot(__LINE__, mask, !(vote)) == 0)
#define __shfl_sync(...) emulator::shuffle<emulator::Shuffle::kIndex>(__LINE__, __VA_ARGS__)
#define __shfl_up_sync(...) emulator::shuffle<emulator::Shuffle::kUp>(__LINE__, __VA_ARGS__)
#define __shfl_down_sync(...) emulator::shuffle<emulator::Shuffle::kDown>(__LINE__, __VA_ARGS__)
#define __shfl_xor_sync(...) emulator::shuffle<emulator::Shuffle::kXor>(__LINE__, __VA_ARGS__)

namespace emulator {

enum class Shuffle { kIndex, kUp, kDown, kXor };

template <Shuffle Kind, class T>
T shuffle(int line, unsigned mask, T value, int amount, int width = 32) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8);
  uint64_t word = 0;
  std::memcpy(&word, &value, sizeof(T));
  const uint64_t* words = warp_exchange(line, mask, word);
  const int self = lane(), first = self / width * width;
  const int source = Kind == Shuffle::kIndex  ? first + (amount & (width - 1))
                     : Kind == Shuffle::kUp   ? self - amount
                     : Kind == Shuffle::kDown ? self + amount
                                              : self ^ amount;
  const int lowest = Kind == Shuffle::kXor ? 0 : first;
  if (source >= lowest && source < first + width) std::memcpy(&value, words + source, sizeof(T));
  return value;
}

inline unsigned ballot(int line, unsigned mask, bool vote) {
  const uint64_t* words = warp_exchange(line, mask, vote);
  unsigned votes = 0;
  for (int i = 0; i < 32; ++i) votes |= static_cast<unsigned>(words[i]) << i;
  return votes;
}

template <class T>
concept AtomicWord = std::is_same_v<T, int> || std::is_same_v<T, unsigned> || std::is_same_v<T, unsigned long long>;

// A fiber is never interrupted, so a plain update is atomic.
template <AtomicWord T>
T replace(T* address, std::type_identity_t<T> value) {
  const T old = *address;
  *address = value;
  return old;
}

}  // namespace emulator

// clang-format off
template <class T> T atomicAdd(T* at, std::type_identity_t<T> value) { return emulator::replace(at, *at + value); }
template <class T> T atomicMax(T* at, std::type_identity_t<T> value) { return emulator::replace(at, *at < value ? value : *at); }
template <class T> T atomicMin(T* at, std::type_identity_t<T> value) { return emulator::replace(at, value < *at ? value : *at); }
template <class T> T atomicOr(T* at, std::type_identity_t<T> value) { return emulator::replace(at, *at | value); }
template <class T> T atomicAnd(T* at, std::type_identity_t<T> value) { return emulator::replace(at, *at & value); }
template <class T> T atomicExch(T* at, std::type_identity_t<T> value) { return emulator::replace(at, value); }
// clang-format on

inline void __threadfence() {}

template <class T>
T __ldg(const T* address) {
  return *address;
}

template <class T>
T __ldcg(const T* address) {
  return *address;
}

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline void __stwb(uint4* address, uint4 value) { *address = value; }

inline int __popc(unsigned word) { return std::popcount(word); }
inline int __popcll(unsigned long long word) { return std::popcount(word); }
inline int __clz(int word) { return std::countl_zero(static_cast<unsigned>(word)); }
inline int __ffs(int word) { return __builtin_ffs(word); }
inline int __ffsll(long long word) { return __builtin_ffsll(word); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline float __uint_as_float(unsigned word) { return std::bit_cast<float>(word); }
inline float __int_as_float(int word) { return std::bit_cast<float>(word); }
inline long long __double_as_longlong(double value) { return std::bit_cast<long long>(value); }
inline double __longlong_as_double(long long word) { return std::bit_cast<double>(word); }

template <class T>
T min(T a, T b) {
  return b < a || a != a ? b : a;
}

template <class T>
T max(T a, T b) {
  return b > a || a != a ? b : a;
}
