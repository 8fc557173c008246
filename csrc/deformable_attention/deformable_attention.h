// Multi-scale deformable attention: its parameters, and the geometry of one sample, which both devices share.
//
// A "row" is one head of one query. It has levels × points samples, and each reads the four pixels round it.
#pragma once

#include <cmath>

#include "common/context.h"
#include "common/scalar.h"

namespace fastdet::attention {

inline constexpr int kMaxLevels = 16;
inline constexpr int64_t kMaxPerImage = 1 << 30;  // elements of any tensor, so that offsets in an image are ints

struct Level {
  int height, width;
  int first;  // its first pixel in `value`
};

// All tensors are contiguous, and none is empty. Locations, weights and their gradients hold Math<T>.
struct Params {
  Dtype dtype;
  const void* value;      // [batch, pixels, heads, channels]
  const void* locations;  // [batch, queries, heads, level_count, points, 2]
  const void* weights;    // [batch, queries, heads, level_count, points]
  int64_t batch;
  int pixels, queries, heads, channels, level_count, points;
  Level levels[kMaxLevels];

  FASTDET_HOST_DEVICE int row_samples() const { return level_count * points; }
  FASTDET_HOST_DEVICE int pixel_stride() const { return heads * channels; }
  FASTDET_HOST_DEVICE int image_stride() const { return pixels * pixel_stride(); }
};

struct Forward : Params {
  void* output;  // [batch, queries, heads, channels]
};

struct Backward : Params {
  const void* grad;
  void* grad_value;  // null if it is not wanted
  void* grad_locations;
  void* grad_weights;
};

void run(const Forward& params, Context& context);
void run(const Backward& params, Context& context);

// The four pixels round a sample. Corner 0 is pixel (x, y), 1 is to its right, and 2 and 3 are below those.
template <class Real>
struct Cell {
  int x = -2, y = -2;        // by default no corner is on the map
  Real right = 0, down = 0;  // how far the sample lies from corner 0

  FASTDET_HOST_DEVICE bool has(int corner, const Level& level) const {
    return static_cast<unsigned>(x + corner % 2) < static_cast<unsigned>(level.width) &&
           static_cast<unsigned>(y + corner / 2) < static_cast<unsigned>(level.height);
  }

  FASTDET_HOST_DEVICE Real corner_weight(int corner) const {
    return (corner % 2 ? right : 1 - right) * (corner / 2 ? down : 1 - down);
  }
};

// location × size - 0.5, rounded as `grid_sample(2 * location - 1)` rounds it. A model starts its training with samples
// on the pixels' centres, where the slope jumps, so the last bit decides which gradient a location gets.
template <class Real>
FASTDET_HOST_DEVICE Real in_pixels(Real location, int size) {
  const Real grid = 2 * location - 1;
  return std::fma(grid + 1, static_cast<Real>(size) / 2, Real{-0.5});
}

// A location that is not finite is off the map.
template <class Real>
FASTDET_HOST_DEVICE Cell<Real> locate(Real location_x, Real location_y, const Level& level) {
  const Real x = in_pixels(location_x, level.width), y = in_pixels(location_y, level.height);
  if (!(x >= -1 && x < level.width && y >= -1 && y < level.height)) return {};
  const Real left = std::floor(x), top = std::floor(y);
  return {static_cast<int>(left), static_cast<int>(top), x - left, y - top};
}

template <class Real>
struct SampleGradient {
  Real x, y, weight;
};

// `dots` holds the product of the row's gradient with each corner's pixel, or 0 for a corner off the map.
template <class Real>
FASTDET_HOST_DEVICE SampleGradient<Real> sample_gradient(const Real (&dots)[4], const Cell<Real>& cell, Real weight,
                                                         const Level& level) {
  const Real top = (1 - cell.right) * dots[0] + cell.right * dots[1];
  const Real bottom = (1 - cell.right) * dots[2] + cell.right * dots[3];
  const Real across = (1 - cell.down) * (dots[1] - dots[0]) + cell.down * (dots[3] - dots[2]);
  return {across * weight * level.width, (bottom - top) * weight * level.height,
          (1 - cell.down) * top + cell.down * bottom};
}

}  // namespace fastdet::attention
