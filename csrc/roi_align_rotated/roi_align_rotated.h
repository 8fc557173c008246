// RoIAlign of rotated boxes. A RoI is one even grid of bilinear samples in its own frame, and a bin averages a block of
// them. The grid is turned against the map, so its weights are not separable as an upright RoI's are. But the samples
// near any part of the map are a block of the grid too, which bounds the work of a huge RoI and lets a pixel find the
// samples that read it. Coordinates and edges are as in roi_align/roi_align.h.
#pragma once

#include "common/rotated_box.h"
#include "roi_align/roi_align.h"

namespace fastdet::rotated_roi {

using roi::Range, roi::Status, rotated::dot, rotated::magnitude;

inline constexpr int kMaxBins = 1024;  // along one side

// Both maps are dense, and not empty where they are written.
struct Params {
  Dtype dtype;
  FeatureMap map, pooled;
  bool map_is_channels_last, pooled_is_channels_last;
  const void* rois;  // [K, 6], in the maths type of `dtype`
  double scale;
  int sampling_ratio;
  bool aligned;

  FASTDET_HOST_DEVICE int bins() const { return pooled.height * pooled.width; }
};

struct Forward : Params {};   // reads `map` and writes `pooled`
struct Backward : Params {};  // reads the gradient of `pooled` and writes that of `map`

void run(const Forward& params, Context& context);
void run(const Backward& params, Context& context);

// A RoI's samples along one of its own axes.
template <class Real>
struct Axis {
  Real step, per_step;
  int per_bin, count;

  FASTDET_HOST_DEVICE Real offset_of(int sample) const { return product(Real(2 * sample + 1 - count), step / 2); }

  // The samples within `reach` of an offset from the centre.
  FASTDET_HOST_DEVICE Range near(Real offset, Real reach) const {
    const Real middle = offset * per_step + Real(count - 1) / 2, half = reach * magnitude(per_step);
    const auto clamp = [&](Real sample) { return int(lesser(greater(sample, Real{0}), Real(count))); };
    return {clamp(std::ceil(middle - half)), clamp(std::floor(middle + half) + 1)};
  }

  FASTDET_HOST_DEVICE Range in_bin(int bin, Range within) const {
    return {greater(bin * per_bin, within.begin), lesser((bin + 1) * per_bin, within.end)};
  }
};

// A block of a RoI's samples.
struct Samples {
  Range x, y;

  FASTDET_HOST_DEVICE bool is_empty() const { return x.begin >= x.end || y.begin >= y.end; }
};

// Where a sample lies along one axis of the map. `high` is `low` where it has no weight.
template <class Real>
struct Between {
  int low, high;
  Real fraction;

  FASTDET_HOST_DEVICE Between(Real position, int size) {
    const Real clamped = lesser(greater(position, Real{0}), Real(size - 1));
    low = static_cast<int>(clamped), fraction = clamped - low, high = low + (fraction > 0);
  }

  FASTDET_HOST_DEVICE Real weight_of(int pixel) const {
    return pixel == low ? 1 - fraction : pixel == high ? fraction : 0;
  }
};

// The four pixels that a sample reads, and their weights in its bin.
template <class Real>
struct Taps {
  int64_t pixels[4];
  Real weights[4];
};

// A row of `rois`, placed on the map. Only a valid one has samples.
template <class Real>
struct alignas(16) Region {
  Real x, y, cos, sin;
  Axis<Real> across, down;
  Samples on_map;
  Real sample_weight, error;  // of a sample in its bin, and the most that rounding moves a sample
  int image;
  Status status;

  // At least the samples in an upright window of the map, given by its centre and half its sides.
  FASTDET_HOST_DEVICE Samples near(Real centre_x, Real centre_y, Real half_width, Real half_height) const {
    const Real dx = centre_x - x, dy = centre_y - y, c = magnitude(cos), s = magnitude(sin);
    return {across.near(cos * dx + sin * dy, c * half_width + s * half_height + error),
            down.near(cos * dy - sin * dx, s * half_width + c * half_height + error)};
  }

  // Calls `visit(x, y)` with the sample's place, if it counts.
  template <class Visit>
  FASTDET_HOST_DEVICE void locate(const FeatureMap& map, int column, int row, const Visit& visit) const {
    const Real u = across.offset_of(column), v = down.offset_of(row);
    const Real at_x = x + dot(cos, -sin, u, v), at_y = y + dot(sin, cos, u, v);
    if (at_x >= -1 && at_x <= map.width && at_y >= -1 && at_y <= map.height) {
      visit(Between<Real>(at_x, map.width), Between<Real>(at_y, map.height));
    }
  }

  // Calls `visit(taps)` for each sample of a bin that counts.
  template <class Visit>
  FASTDET_HOST_DEVICE void for_each_sample(const Params& params, int bin, const Visit& visit) const {
    const int bin_row = bin / params.pooled.width;
    const Range rows = down.in_bin(bin_row, on_map.y),
                columns = across.in_bin(bin - bin_row * params.pooled.width, on_map.x);
#pragma unroll 1
    for (int row = rows.begin; row < rows.end; ++row) {
#pragma unroll 1
      for (int column = columns.begin; column < columns.end; ++column) {
        locate(params.map, column, row, [&](const Between<Real>& x, const Between<Real>& y) {
          const int64_t upper = int64_t{y.low} * params.map.width, lower = int64_t{y.high} * params.map.width;
          const Real above = (1 - y.fraction) * sample_weight, below = y.fraction * sample_weight,
                     left = 1 - x.fraction;
          visit(Taps<Real>{{upper + x.low, upper + x.high, lower + x.low, lower + x.high},
                           {above * left, above * x.fraction, below * left, below * x.fraction}});
        });
      }
    }
  }
};

template <class Real>
FASTDET_HOST_DEVICE Axis<Real> axis_of(const Params& params, Real length, int bins) {
  if (!params.aligned) length = greater(length, Real{1});
  const int per_bin = params.sampling_ratio > 0 ? params.sampling_ratio : greater(int(std::ceil(length / bins)), 0);
  const Real step = length / Real(greater(per_bin * bins, 1));
  return {step, 1 / (magnitude(step) > Real(1e-12) ? step : Real(1e-12)), per_bin, per_bin * bins};
}

template <class Real>
FASTDET_HOST_DEVICE Region<Real> region_of(const Params& params, int64_t row) {
  const Real* roi = static_cast<const Real*>(params.rois) + 6 * row;
  const Real scale = params.scale, shift = params.aligned ? 0.5 : 0, angle = roi[5];
  const Real x = product(roi[1], scale), y = product(roi[2], scale);
  const Real width = product(roi[3], scale), height = product(roi[4], scale);
  const auto fits = [](Real value) { return magnitude(value) < kMaxMapSide; };
  const bool is_good = fits(x) && fits(y) && fits(width) && fits(height) && magnitude(angle) < rotated::kLimit;
  const Real index_and_box[] = {roi[0], is_good ? 0 : Real(NAN), 0, 0, 0};
  Region<Real> region{.image = -1, .status = roi::status_of(index_and_box, params.map.batch)};
  const FeatureMap& map = params.map;
  if (region.status != Status::kValid || map.pixels() == 0) return region;

  const auto [cos, sin] = rotated::direction_of<double>(angle);
  region.image = static_cast<int>(roi[0]);
  region.x = x - shift, region.y = y - shift, region.cos = cos, region.sin = sin;
  region.across = axis_of(params, width, params.pooled.width);
  region.down = axis_of(params, height, params.pooled.height);
  region.sample_weight = 1 / greater(Real(region.across.per_bin) * Real(region.down.per_bin), Real{1});
  const Real sizes = magnitude(x) + magnitude(y) + magnitude(width) + magnitude(height);
  region.error = (sizes + map.width + map.height) * Real(0x1p-20) + Real(1e-3);
  const Real half_width = Real(map.width - 1) / 2, half_height = Real(map.height - 1) / 2;
  region.on_map = region.near(half_width, half_height, half_width + 1, half_height + 1);
  return region;
}

}  // namespace fastdet::rotated_roi
