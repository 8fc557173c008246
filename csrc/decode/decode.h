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

// NaN stays NaN, so that suppression drops the box.
template <class Real>
FASTDET_HOST_DEVICE Real clamped(Real value, Real low, Real high) {
  return value < low ? low : value > high ? high : value;
}

// One axis of a box.
template <class Real>
class Span {
 public:
  FASTDET_HOST_DEVICE Span(const Params& params, Real offset, Real growth, Real prior_low, Real prior_high, Real floor,
                           Real ceiling)
      : floor_(floor), ceiling_(ceiling) {
    const Real size = prior_high - prior_low, centre_std = params.centre_std, size_std = params.size_std;
    const Real wanted = growth * size_std,
               log_scale = clamped<Real>(wanted, params.min_log_scale, params.max_log_scale);
    const Real centre = (prior_low + prior_high) / 2 + offset * centre_std * size,
               half = size / 2 * std::exp(log_scale);
    low_ = centre - half, high_ = centre + half;
    offset_slope_ = centre_std * size, growth_slope_ = log_scale == wanted ? half * size_std : 0;
  }

  FASTDET_HOST_DEVICE Real low() const { return clamped(low_, floor_, ceiling_); }
  FASTDET_HOST_DEVICE Real high() const { return clamped(high_, floor_, ceiling_); }

  // Turns the gradients of the two ends into those of the offset and the growth.
  FASTDET_HOST_DEVICE void pass_back(Real& first, Real& second) const {
    const Real grad_low = low() == low_ ? first : 0, grad_high = high() == high_ ? second : 0;
    first = (grad_low + grad_high) * offset_slope_, second = (grad_high - grad_low) * growth_slope_;
  }

 private:
  Real floor_, ceiling_, low_, high_, offset_slope_, growth_slope_;
};

template <class T>
FASTDET_HOST_DEVICE void decode_row(const Params& params, int64_t image, int64_t row) {
  using Real = Math<T>;
  const int64_t index = image * params.count + row;
  const T* deltas = static_cast<const T*>(params.deltas) + image * params.image_stride + row * params.row_stride;
  const Box<Real> prior = static_cast<const Box<Real>*>(params.priors)[params.prior_per_image ? index : row];
  const auto span = [&](int axis, Real low, Real high) {
    const Real floor = params.image_sizes ? 0 : -INFINITY;
    const Real ceiling = params.image_sizes ? Real(params.image_sizes[2 * image + 1 - axis]) : Real(INFINITY);
    return Span<Real>(params, deltas[axis * params.column_stride], deltas[(axis + 2) * params.column_stride], low, high,
                      floor, ceiling);
  };
  const Span<Real> x = span(0, prior.x1, prior.x2), y = span(1, prior.y1, prior.y2);
  Box<Real> result{x.low(), y.low(), x.high(), y.high()};
  if (params.grad) {
    result = static_cast<const Box<Real>*>(params.grad)[index];
    x.pass_back(result.x1, result.x2), y.pass_back(result.y1, result.y2);
  }
  static_cast<Box<Real>*>(params.result)[index] = result;
}

}  // namespace fastdet::decoding
