// From a network's deltas to boxes in the image. A row is one box of one image.
#pragma once

#include <cmath>

#include "common/box.h"
#include "common/context.h"

namespace fastdet::decoding {

struct Params {
  Dtype dtype;  // of the deltas. All else is in the maths' type
  const void* deltas;
  int64_t image_stride, row_stride, column_stride;  // of the deltas, which are columns of a predictor's output
  const void* priors;                               // [count, 4], or [images, count, 4]
  bool prior_per_image;
  const int64_t* image_sizes;  // [images, 2], or null for no clipping
  int64_t images, count;
  double centre_std, size_std, min_log_scale, max_log_scale;
  const void* grad;  // [images, count, 4], or null
  void* result;      // [images, count, 4]: the boxes or, given their `grad`, that of the deltas
};

void run(const Params& params, Context& context);

// Here and below, V is Real for one box, or on the CPU a vector of Real.
// NaN stays NaN, so that suppression drops the box.
template <class V>
FASTDET_HOST_DEVICE V clamped(V value, V low, V high) {
  return value < low ? low : value > high ? high : value;
}

// One axis of a box. `exp` is the device's own.
template <class Real, class V>
class Span {
 public:
  template <class Exp>
  FASTDET_HOST_DEVICE Span(const Params& params, V offset, V growth, V prior_low, V prior_high, Real floor,
                           Real ceiling, const Exp& exp)
      : floor_(all(floor)), ceiling_(all(ceiling)) {
    const Real centre_std = params.centre_std, size_std = params.size_std;
    const V size = prior_high - prior_low, wanted = growth * size_std;
    const V log_scale = clamped(wanted, all(params.min_log_scale), all(params.max_log_scale));
    const V centre = (prior_low + prior_high) / 2 + offset * centre_std * size, half = size / 2 * exp(log_scale);
    low_ = centre - half, high_ = centre + half;
    offset_slope_ = centre_std * size, growth_slope_ = log_scale == wanted ? half * size_std : V{};
  }

  FASTDET_HOST_DEVICE V low() const { return clamped(low_, floor_, ceiling_); }
  FASTDET_HOST_DEVICE V high() const { return clamped(high_, floor_, ceiling_); }

  // Turns the gradients of the two ends into those of the offset and the growth.
  FASTDET_HOST_DEVICE void pass_back(V& first, V& second) const {
    const V grad_low = low() == low_ ? first : V{}, grad_high = high() == high_ ? second : V{};
    first = (grad_low + grad_high) * offset_slope_, second = (grad_high - grad_low) * growth_slope_;
  }

 private:
  static FASTDET_HOST_DEVICE V all(Real value) { return value - V{}; }

  V floor_, ceiling_, low_, high_, offset_slope_, growth_slope_;
};

// What an image's boxes are clipped to.
template <class Real>
FASTDET_HOST_DEVICE Box<Real> bounds_of(const Params& params, int64_t image) {
  if (!params.image_sizes) return {-INFINITY, -INFINITY, INFINITY, INFINITY};
  return {0, 0, Real(params.image_sizes[2 * image + 1]), Real(params.image_sizes[2 * image])};
}

// The box or, if there is a `params.grad`, the gradient of the deltas. Only then is `load_grad` called.
template <class Real, class V, class LoadGrad, class Exp>
FASTDET_HOST_DEVICE Box<V> decode_box(const Params& params, const Box<V>& deltas, const Box<V>& prior,
                                      const Box<Real>& bounds, const LoadGrad& load_grad, const Exp& exp) {
  const Span<Real, V> x(params, deltas.x1, deltas.x2, prior.x1, prior.x2, bounds.x1, bounds.x2, exp);
  const Span<Real, V> y(params, deltas.y1, deltas.y2, prior.y1, prior.y2, bounds.y1, bounds.y2, exp);
  if (!params.grad) return {x.low(), y.low(), x.high(), y.high()};
  Box<V> grad = load_grad();
  x.pass_back(grad.x1, grad.x2), y.pass_back(grad.y1, grad.y2);
  return grad;
}

template <class T>
FASTDET_HOST_DEVICE void decode_row(const Params& params, int64_t image, int64_t row) {
  using Real = Math<T>;
  const int64_t index = image * params.count + row, step = params.column_stride;
  const T* source = static_cast<const T*>(params.deltas) + image * params.image_stride + row * params.row_stride;
  const Box<Real> deltas{source[0], source[step], source[2 * step], source[3 * step]};
  const Box<Real> prior = static_cast<const Box<Real>*>(params.priors)[params.prior_per_image ? index : row];
  static_cast<Box<Real>*>(params.result)[index] = decode_box(
      params, deltas, prior, bounds_of<Real>(params, image),
      [&] { return static_cast<const Box<Real>*>(params.grad)[index]; }, [](Real x) { return std::exp(x); });
}

}  // namespace fastdet::decoding
