// All that follows a convolution, in one pass: a bias or a frozen batch norm, then residuals or a 2×2 max-pool, and
// ReLU. Every map is dense, 16-byte aligned and in the same layout.
#pragma once

#include <cmath>

#include "common/context.h"
#include "common/scalar.h"

namespace fastdet::epilogue {

inline constexpr int kMaxResiduals = 4;

enum class Pool { kNone, kFloor, kCeil };  // as fastdet/ops/epilogue.py numbers them

// In memory, either layout is [maps, height, width, depth]: a map is an image in channels-last, and otherwise a plane.
struct Shape {
  int64_t images;
  int channels, height, width;
  bool channels_last;

  FASTDET_HOST_DEVICE int64_t maps() const { return channels_last ? images : images * channels; }
  FASTDET_HOST_DEVICE int depth() const { return channels_last ? channels : 1; }
  FASTDET_HOST_DEVICE int64_t pixels() const { return int64_t{height} * width; }
  FASTDET_HOST_DEVICE int64_t size() const { return images * channels * pixels(); }

  Shape pooled(Pool pool) const {
    if (pool == Pool::kNone) return *this;
    const int spare = pool == Pool::kCeil;
    return {images, channels, (height + spare) / 2, (width + spare) / 2, channels_last};
  }
};

// What one channel's values go through: value × scale + shift.
template <class Real>
struct ScaleShift {
  Real scale, shift, mean, inverse_deviation;
};

// Each is [channels]. A plain bias has no `weight`, `mean` or `variance`, and may be absent too.
struct Affine {
  const void *bias, *weight, *mean, *variance;
  bool is_wide;  // they are fp32 beside half-precision maps, as under autocast
  double eps;

  template <class T>
  FASTDET_HOST_DEVICE ScaleShift<Math<T>> scale_shift(int channel) const {
    using Real = Math<T>;
    const auto read = [&](const void* values) -> Real {
      if (sizeof(T) < sizeof(Real) && is_wide) return static_cast<const Real*>(values)[channel];
      return static_cast<const T*>(values)[channel];
    };
    if (!weight) return from_bias(bias ? read(bias) : -Real{0});
    return from_norm(read(bias), read(weight), read(mean), read(variance));
  }

  template <class Real>
  static FASTDET_HOST_DEVICE ScaleShift<Real> from_bias(Real bias) {
    return {1, bias, 0, 1};
  }

  template <class Real>
  FASTDET_HOST_DEVICE ScaleShift<Real> from_norm(Real bias, Real weight, Real mean, Real variance) const {
#ifdef __CUDA_ARCH__
    const Real inverse_deviation = rsqrt(variance + static_cast<Real>(eps));
#else
    const Real inverse_deviation = 1 / std::sqrt(variance + static_cast<Real>(eps));
#endif
    return {weight * inverse_deviation, bias - mean * (weight * inverse_deviation), mean, inverse_deviation};
  }
};

struct Residual {
  const void* data;
  int halvings;  // of its sides. Each of its pixels is added to a square of 2^halvings a side
};

struct Params {
  Dtype dtype;
  Shape shape;  // of the input, which is not empty
  const void* input;
  Affine affine;
  bool relu;
  Pool pool;
};

struct Forward : Params {
  Residual residuals[kMaxResiduals];  // none with a pool
  int residual_count;
  void* output;
};

// `input` is there with a pool, whose choices are made again, and for a norm's parameters. `output` is there for a ReLU
// with no pool. `grad_sum`, which is what the residuals get, and the last two, in the maths' type, may be null.
struct Backward : Params {
  const void *grad, *output;
  void *grad_input, *grad_sum, *grad_bias, *grad_weight;
};

void run(const Forward& params, Context& context);
void run(const Backward& params, Context& context);

// As in torch, NaN passes a ReLU and wins a pool, and of equal values the first wins.
template <class Real>
FASTDET_HOST_DEVICE Real rectified(Real value) {
  return value < 0 ? Real{} : value;
}

template <class Real>
FASTDET_HOST_DEVICE auto beats(Real value, Real best) {
  return (value > best) | (value != value);
}

}  // namespace fastdet::epilogue
