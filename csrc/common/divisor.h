// Integer division by one multiplication and a shift, since a GPU has no instruction that divides integers.
#pragma once

#include <bit>

#include "common/cuda.h"

namespace fastdet {

// Divides numbers below 2^31 by a divisor that is known before the launch. The CPU works out its constants.
struct FastDivisor {
  unsigned magic = 0, shift = 0;

  explicit FastDivisor(unsigned divisor = 1) : shift(std::bit_width(divisor - 1)) {
    magic = (((uint64_t{1} << shift) - divisor) << 32) / divisor + 1;
  }

  __device__ __forceinline__ int quotient(unsigned number) const { return (__umulhi(number, magic) + number) >> shift; }
};

// For a divisor that is known only inside a kernel: its constant costs one float division. The result is exact
// while the dividend is under 4,096 and its product with the divisor is under 2²⁰.
struct SmallDivisor {
  unsigned value, reciprocal;

  __device__ __forceinline__ explicit SmallDivisor(unsigned value)
      : value(value), reciprocal(static_cast<unsigned>(0x1p20f / value) + 1) {}
  __device__ __forceinline__ unsigned quotient(unsigned number) const { return number * reciprocal >> 20; }
  __device__ __forceinline__ unsigned remainder(unsigned number) const { return number - quotient(number) * value; }
};

}  // namespace fastdet
