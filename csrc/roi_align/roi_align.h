// RoIAlign. A bin averages a grid of bilinear samples, which is separable: along each axis its samples merge into one
// weight for each pixel they touch, and a pixel's weight in the bin is the product of its two weights.
//
// Pixel i lies at coordinate i. A sample outside [-1, size] counts as zero, and one inside is clamped to the map.
#pragma once

#include <cmath>

#include "common/context.h"
#include "common/feature_map.h"

namespace fastdet::roi {

inline constexpr int kMaxLevels = 8;
inline constexpr int kMaxSamplingRatio = 1024;

struct Level {
  FeatureMap map;
  double scale;
};

struct Params {
  Dtype dtype;
  Level levels[kMaxLevels];
  int level_count;
  const void* rois;   // [K, 5], in the maths type of `dtype`
  FeatureMap pooled;  // [K, C, bins down, bins across]
  int sampling_ratio;
  bool aligned;
  double finest_scale;
  bool channels_last;  // the layout of whatever is written, which is dense
};

struct Forward : Params {};   // reads the levels and writes `pooled`
struct Backward : Params {};  // reads the gradient of `pooled` and writes the gradients of the levels

void run(const Forward& params, Context& context);
void run(const Backward& params, Context& context);

// Pixels [begin, end) of one axis.
struct Range {
  int begin, end;
  FASTDET_HOST_DEVICE bool overlaps(Range other) const { return begin < end && begin < other.end && other.begin < end; }
};

template <class Real>
FASTDET_HOST_DEVICE bool is_finite(Real value) {
  return value - value == 0;
}

// The bins of one RoI along one axis of its map.
template <class Real>
struct Axis {
  Real start, bin_size;
  Real samples;  // in each bin. A huge RoI has more than an integer holds
  int size;

  FASTDET_HOST_DEVICE Real start_of(int bin) const { return start + product(static_cast<Real>(bin), bin_size); }

  FASTDET_HOST_DEVICE Real position_of(Real bin_start, Real sample) const {
    return bin_start + (sample + Real{0.5}) * bin_size / samples;
  }

  // Calls `visit(position)`, in rising order and clamped to the map, for at least those samples of `bin` that count and
  // are near `window`.
  template <class Visit>
  FASTDET_HOST_DEVICE void for_each_sample(int bin, Range window, Visit&& visit) const {
    const Real bin_start = start_of(bin);
    Real first = 0, count = samples;
    if (samples > 8 && 2 * bin_size >= samples) {
      // These samples are at least half a pixel apart, so the window bounds the work however large the RoI is.
      first = std::fmax(std::floor((window.begin - 1 - bin_start) * (samples / bin_size)) - 2, Real{0});
      count = std::fmax(std::fmin(samples - first, static_cast<Real>(2 * (window.end - window.begin) + 8)), Real{0});
    }
#pragma unroll 1
    for (int i = 0, steps = static_cast<int>(count); i < steps; ++i) {
      const Real step = first + static_cast<Real>(bin_size < 0 ? steps - 1 - i : i);
      const Real position = position_of(bin_start, step);
      if (position >= -1 && position <= size) visit(position < 0 ? 0 : position < size - 1 ? position : size - 1);
    }
  }

  // Calls `visit(tap)` in pixel order for each pixel that has a weight in `bin`.
  template <class Visit>
  FASTDET_HOST_DEVICE void for_each_tap(int bin, Visit&& visit) const {
    const Real sample_weight = 1 / samples;
    const auto emit = [&](int pixel, Real weight) {
      if (weight > 0) visit(Tap<Real>{pixel, weight * sample_weight});
    };
    int pixel = -2;
    Real here = 0, next = 0;  // the weights so far of `pixel` and of its neighbour
    for_each_sample(bin, {0, size}, [&](Real position) {
      const int low = static_cast<int>(position);
      if (low != pixel) {
        emit(pixel, here);
        if (low != pixel + 1) emit(pixel + 1, next);
        here = low == pixel + 1 ? next : 0;
        next = 0;
        pixel = low;
      }
      here += 1 - (position - low);
      next += position - low;
    });
    emit(pixel, here);
    emit(pixel + 1, next);
  }

  // Covers every pixel that has a weight in bins [begin, end).
  FASTDET_HOST_DEVICE Range pixel_range(int begin, int end) const {
    if (samples == 0) return {0, 0};
    const Real from = position_of(start_of(begin), 0), to = position_of(start_of(end - 1), samples - 1);
    const auto clamp = [&](Real position) {
      return static_cast<int>(std::fmin(std::fmax(position, Real{0}), static_cast<Real>(size - 1)));
    };
    return {clamp(std::fmin(from, to)), clamp(std::ceil(std::fmax(from, to))) + 1};
  }
};

enum class Status { kValid, kPadding, kNotFinite, kBadIndex };

// A row of `rois`, placed on its map. Only a valid one has samples.
template <class Real>
struct Region {
  Status status;
  int level;
  int64_t image;
  Axis<Real> y, x;
};

template <class Real>
FASTDET_HOST_DEVICE Status status_of(const Real* roi, int64_t batch) {
  const bool finite = is_finite(roi[1]) & is_finite(roi[2]) & is_finite(roi[3]) & is_finite(roi[4]);
  if ((roi[0] >= 0) & (roi[0] < static_cast<Real>(batch))) return finite ? Status::kValid : Status::kNotFinite;
  return roi[0] == -1 ? Status::kPadding : is_finite(roi[0]) ? Status::kBadIndex : Status::kNotFinite;
}

// The clamped floor of log2(sqrt(area) / finest_scale + 1e-6), by comparisons, which every device rounds alike.
template <class Real>
FASTDET_HOST_DEVICE int level_of(const Params& params, const Real* roi) {
  const Real area = (roi[3] - roi[1]) * (roi[4] - roi[2]);
  const Real size = std::sqrt(area) / static_cast<Real>(params.finest_scale) + static_cast<Real>(1e-6);
  int level = 0;
#pragma unroll
  for (int next = 1; next < kMaxLevels; ++next) level += size >= static_cast<Real>(1 << next);
  return level < params.level_count ? level : params.level_count - 1;
}

template <class Real>
FASTDET_HOST_DEVICE Axis<Real> axis_of(const Params& params, Real from, Real to, Real scale, int bins, int size) {
  const Real offset = params.aligned ? Real{0.5} : Real{0};
  const Real start = product(from, scale) - offset, length = (product(to, scale) - offset) - start;
  const Real bin_size = (!params.aligned && length < 1 ? 1 : length) / static_cast<Real>(bins);
  const Real samples = params.sampling_ratio > 0 ? static_cast<Real>(params.sampling_ratio) : std::ceil(bin_size);
  return {start, bin_size, size > 0 && samples > 0 && is_finite(bin_size) ? samples : 0, size};
}

template <class Real>
FASTDET_HOST_DEVICE Region<Real> region_of(const Params& params, int64_t row) {
  const Real* values = static_cast<const Real*>(params.rois) + 5 * row;
  const Real roi[] = {values[0], values[1], values[2], values[3], values[4]};  // a GPU waits once for all five
  const Status status = status_of(roi, params.levels[0].map.batch);
  if (status != Status::kValid) return {status, 0, 0, {}, {}};
  const int level = level_of(params, roi);
  const Real scale = static_cast<Real>(params.levels[level].scale);
  const FeatureMap& map = params.levels[level].map;
  return {status, level, static_cast<int64_t>(roi[0]),
          axis_of(params, roi[2], roi[4], scale, params.pooled.height, map.height),
          axis_of(params, roi[1], roi[3], scale, params.pooled.width, map.width)};
}

// What every bin of a row that is not valid holds.
template <class Real>
FASTDET_HOST_DEVICE Real filler(Status status) {
  return status == Status::kNotFinite || status == Status::kBadIndex ? static_cast<Real>(NAN) : 0;
}

}  // namespace fastdet::roi
