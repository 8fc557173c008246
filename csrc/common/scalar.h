// Element types, and the step from a tensor's dtype to a C++ type.
#pragma once

#include <torch/headeronly/core/ScalarType.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cstdint>
#include <type_traits>

#include "common/check.h"

#ifdef __CUDACC__
#define FASTDET_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define FASTDET_HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace fastdet {

using Dtype = torch::headeronly::ScalarType;
using torch::headeronly::BFloat16;
using torch::headeronly::Half;

// The type in which arithmetic on stored values of type T runs.
template <class T>
using Math = std::conditional_t<std::is_same_v<T, double>, double, float>;

inline Dtype math_dtype(Dtype dtype) { return dtype == Dtype::Double ? Dtype::Double : Dtype::Float; }

inline bool is_floating(Dtype dtype) {
  return dtype == Dtype::Float || dtype == Dtype::Double || dtype == Dtype::Half || dtype == Dtype::BFloat16;
}

// Calls `body(T{})` with T float or double.
template <class Body>
void dispatch_math(Dtype dtype, Body&& body) {
  if (dtype == Dtype::Float) return body(float{});
  if (dtype == Dtype::Double) return body(double{});
  fail("fastdet has no kernel for dtype ", torch::headeronly::toString(dtype));
}

// Calls `body(T{})` with T float, double, Half or BFloat16.
template <class Body>
void dispatch_floating(Dtype dtype, Body&& body) {
  if (dtype == Dtype::Half) return body(Half{});
  if (dtype == Dtype::BFloat16) return body(BFloat16{});
  dispatch_math(dtype, body);
}

template <class A, class B>
FASTDET_HOST_DEVICE constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <class A, class B>
FASTDET_HOST_DEVICE constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

#ifdef __CUDA_ARCH__
__device__ __forceinline__ float product(float a, float b) { return __fmul_rn(a, b); }
__device__ __forceinline__ double product(double a, double b) { return __dmul_rn(a, b); }
__device__ __forceinline__ float lesser(float a, float b) { return fminf(a, b); }
__device__ __forceinline__ float greater(float a, float b) { return fmaxf(a, b); }
#endif

// A product that is never fused into a following sum, so that an IoU or a sample's position rounds alike in every
// kernel. The C++ compiler is told the same by -ffp-contract=off.
template <class T>
FASTDET_HOST_DEVICE T product(T a, T b) {
  return a * b;
}

// The minimum and maximum of two numbers or CPU vectors. Both ignore a NaN in `a`. On the CPU, a NaN in `b` is
// returned.
template <class T>
FASTDET_HOST_DEVICE T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FASTDET_HOST_DEVICE T greater(T a, T b) {
  return a > b ? a : b;
}

inline bool is_aligned(const void* pointer, int bytes = 16) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

}  // namespace fastdet
