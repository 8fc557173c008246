// The CPU kernels work a row of a map at a time, in whole vectors whatever the number of channels.
#pragma once

#include <vector>

#include "common/cpu.h"
#include "epilogue/epilogue.h"

namespace fastdet::epilogue {

inline constexpr int64_t kValuesPerThread = 1 << 15;

// Every channel's scale and shift. In channels-last the table runs on into the first channels again, so that a vector
// can start at any channel.
template <class T>
class ScaleShiftTable {
  using Real = Math<T>;

 public:
  struct Vectors {
    simd::Vec<T> scale, shift, mean;
  };

  explicit ScaleShiftTable(const Params& params) : shape_(params.shape), step_(simd::lanes<T> % shape_.channels) {
    for (int i = 0; i < shape_.channels + simd::lanes<T>; ++i) {
      const ScaleShift<Real> scale_shift = params.affine.scale_shift<T>(i % shape_.channels);
      scales_.push_back(scale_shift.scale), shifts_.push_back(scale_shift.shift), means_.push_back(scale_shift.mean);
    }
  }

  // Calls `body(offset, values left, scale_shifts)` for each vector of `length` values that start on a pixel of `map`.
  template <class Body>
  FASTDET_INLINE void along(int64_t map, int64_t length, const Body& body) const {
    const Real *scales = scales_.data(), *shifts = shifts_.data(), *means = means_.data();
    const int channels = shape_.channels, step = step_;
    const bool varies = shape_.channels_last;
    int channel = varies ? 0 : map % channels;
    Vectors scale_shifts{simd::broadcast(scales[channel]), simd::broadcast(shifts[channel]),
                         simd::broadcast(means[channel])};
    for (int64_t i = 0; i < length; i += simd::lanes<T>) {
      if (varies) {
        scale_shifts = {simd::load(scales + channel), simd::load(shifts + channel), simd::load(means + channel)};
        channel += channel + step < channels ? step : step - channels;
      }
      body(i, length - i, scale_shifts);
    }
  }

 private:
  Shape shape_;
  int step_;
  std::vector<Real> scales_, shifts_, means_;
};

// The two input rows under a row of a pool, after their scale and shift. A missing pixel never wins.
template <class T>
class Windows {
  using Real = Math<T>;
  using V = simd::Vec<T>;
  static constexpr int kLanes = simd::lanes<T>;

 public:
  struct Winner {
    V value, corner;
  };

  Windows(const Params& params, const ScaleShiftTable<T>& scale_shifts)
      : params_(params),
        scale_shifts_(scale_shifts),
        depth_(params.shape.depth()),
        length_(params.shape.width * depth_),
        stride_(length_ + depth_ + 2 * kLanes),
        rows_(2 * stride_) {}

  void read(int64_t map, int y) {
    const Shape& shape = params_.shape;
    has_below_ = 2 * y + 1 < shape.height;
    for (int row = 0; row <= has_below_; ++row) {
      const T* input = static_cast<const T*>(params_.input) + (map * shape.height + 2 * y + row) * length_;
      Real* target = rows_.data() + row * stride_;
      scale_shifts_.along(map, length_, [&](int64_t i, int64_t left, const auto& scale_shift) {
        simd::store(target + i, simd::fma(simd::load(input + i, left), scale_shift.scale, scale_shift.shift));
      });
      std::fill_n(target + length_, depth_, -INFINITY);
    }
  }

  // Calls `body(offset, count, winners)` for runs of the first `width` windows' values, which lie as the output's do.
  template <class Body>
  FASTDET_INLINE void along(int64_t width, const Body& body) const {
    const int64_t runs = depth_ == 1 ? 1 : width, length = depth_ == 1 ? width : depth_;
    for (int64_t x = 0; x < runs; ++x) {
      for (int64_t i = 0; i < length; i += kLanes) {
        Winner best{};
        for (int row = 0; row <= has_below_; ++row) {
          V pair[2];
          load_pair(rows_.data() + row * stride_ + 2 * x * depth_, i, pair);
          if (row == 0) best.value = pair[0];
          for (int side = 0; side < 2; ++side) {
            const auto wins = beats(pair[side], best.value);
            best = {wins ? pair[side] : best.value, wins ? simd::broadcast(Real(2 * row + side)) : best.corner};
          }
        }
        body(x * depth_ + i, std::min<int64_t>(length - i, kLanes), best);
      }
    }
  }

 private:
  FASTDET_INLINE void load_pair(const Real* pixels, int64_t i, V (&pair)[2]) const {
    if (depth_ > 1) {
      pair[0] = simd::load(pixels + i), pair[1] = simd::load(pixels + depth_ + i);
      return;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      pair[0][lane] = pixels[2 * (i + lane)], pair[1][lane] = pixels[2 * (i + lane) + 1];
    }
  }

  const Params& params_;
  const ScaleShiftTable<T>& scale_shifts_;
  const int64_t depth_, length_, stride_;
  std::vector<Real> rows_;
  bool has_below_ = false;
};

}  // namespace fastdet::epilogue
