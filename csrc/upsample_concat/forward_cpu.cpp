// Each thread writes one unbroken run of the output, front to back, so the op is bound by memory as a copy is.
#include <array>

#include "common/cpu.h"
#include "common/resample.h"
#include "upsample_concat/upsample_concat.h"

namespace fastdet::upsample {
namespace {

constexpr int64_t kGrain = 1 << 15;  // elements, as in torch's own copies

template <class Real>
std::array<Tap<Real>, 2> taps_of(const Blend<Real>& blend) {
  return {{{blend.low, 1 - blend.fraction}, {blend.high, blend.fraction}}};
}

template <class T>
void write_pixel(const Pair<T>& pair, int64_t image, int y, int x) {
  const FeatureMap& part = pair.part;
  T* target = pair.joined.template at<T>(image, 0, y, x);
  if (pair.is_copy()) return copy_values(part.at<T>(image, 0, y, x), part.channel_stride, target, part.channels);
  const auto rows = taps_of(pair.y.blend(y)), columns = taps_of(pair.x.blend(x));
  weighted_sum(part.at<T>(image), part.channel_stride, {rows, part.row_stride, columns, part.column_stride}, target,
               part.channels);
}

template <class T>
void write_channels_last(const FeatureMap& joined, const std::vector<Pair<T>>& pairs) {
  const int64_t grain = ceil_div(kGrain, int64_t{joined.width} * joined.channels);
  parallel_for(joined.batch * joined.height, grain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t image = row / joined.height;
      const int y = static_cast<int>(row % joined.height);
      for (int x = 0; x < joined.width; ++x) {
        for (const Pair<T>& pair : pairs) write_pixel(pair, image, y, x);
      }
    }
  });
}

// Resizes planes a row at a time: each input row is stretched once, and an output row blends two stretched rows.
template <class T>
class PlaneResizer {
  using Real = Math<T>;
  using Vec = simd::Vec<T>;
  using Indices = decltype(Vec{} < Vec{});
  static constexpr int kLanes = simd::lanes<T>;

  // A vector of output pixels. When upsampling they lie within one vector of input, and a shuffle picks them out.
  struct Strip {
    Indices low, high;  // from `first_input`
    Vec fraction;
    int first_input, first_output;
  };

 public:
  explicit PlaneResizer(const Pair<T>& pair) : pair_(pair) {
    if (pair.is_copy()) return;
    for (int y = 0; y < pair.y.outputs; ++y) rows_.push_back(pair.y.blend(y));
    for (int x = 0; x < pair.x.outputs; x += kLanes) strips_.push_back(strip_at(x));
    stretched_.resize(2 * strips_.size());
  }

  void write_rows(int64_t image, int channel, int begin, int end) {
    const FeatureMap& part = pair_.part;
    const T* plane = part.at<T>(image, channel);
    const int width = pair_.x.outputs;
    T* target = pair_.joined.template at<T>(image, channel) + int64_t{begin} * width;
    if (pair_.is_copy()) return copy_rows(plane + begin * part.row_stride, end - begin, target);
    Vec *upper = stretched_.data(), *lower = upper + strips_.size();
    int upper_row = -1, lower_row = -1;
    for (int y = begin; y < end; ++y, target += width) {
      const Blend<Real> row = rows_[y];
      if (row.low != upper_row && row.low == lower_row) std::swap(upper, lower), std::swap(upper_row, lower_row);
      if (row.low != upper_row) stretch(plane + (upper_row = row.low) * part.row_stride, upper);
      if (row.high != lower_row) stretch(plane + (lower_row = row.high) * part.row_stride, lower);
      const Vec fraction = simd::broadcast(row.fraction);
      const int last = static_cast<int>(strips_.size()) - 1;
      for (int i = 0; i < last; ++i) simd::store(target + i * kLanes, mix(upper[i], lower[i], fraction));
      simd::store(target + strips_[last].first_output, mix(upper[last], lower[last], fraction), width);
    }
  }

 private:
  static FASTDET_INLINE Vec mix(Vec low, Vec high, Vec fraction) {
    return simd::fma(fraction, high, (1 - fraction) * low);
  }

  // The last strip overlaps the one before, and its input starts early enough to lie inside the row.
  Strip strip_at(int x) {
    const Resize<Real>& axis = pair_.x;
    Strip strip{};
    strip.first_output = std::max(0, std::min(x, axis.outputs - kLanes));
    strip.first_input = std::max(0, std::min(axis.blend(strip.first_output).low, axis.inputs - kLanes));
    for (int lane = 0; lane < kLanes; ++lane) {
      const Blend<Real> blend = axis.blend(std::min(strip.first_output + lane, axis.outputs - 1));
      strip.low[lane] = blend.low - strip.first_input;
      strip.high[lane] = blend.high - strip.first_input;
      strip.fraction[lane] = blend.fraction;
    }
    can_shuffle_ &= strip.high[kLanes - 1] < kLanes && axis.inputs >= kLanes && pair_.part.column_stride == 1;
    return strip;
  }

  FASTDET_INLINE void stretch(const T* row, Vec* target) const {
    if (!can_shuffle_) return stretch_by_lane(row, target);
    for (const Strip& strip : strips_) {
      const Vec window = simd::load(row + strip.first_input);
      *target++ = mix(pick(window, strip.low), pick(window, strip.high), strip.fraction);
    }
  }

  static FASTDET_INLINE Vec pick(Vec window, Indices indices) {
#ifdef __clang__
    Vec picked{};
    for (int lane = 0; lane < kLanes; ++lane) picked[lane] = window[indices[lane]];
    return picked;
#else
    return __builtin_shuffle(window, indices);
#endif
  }

  void stretch_by_lane(const T* row, Vec* target) const {
    const int64_t stride = pair_.part.column_stride;
    for (const Strip& strip : strips_) {
      Vec low{}, high{};
      for (int lane = 0; lane < kLanes; ++lane) {
        low[lane] = row[(strip.first_input + strip.low[lane]) * stride];
        high[lane] = row[(strip.first_input + strip.high[lane]) * stride];
      }
      *target++ = mix(low, high, strip.fraction);
    }
  }

  void copy_rows(const T* source, int64_t rows, T* target) const {
    const FeatureMap& part = pair_.part;
    if (part.row_stride == part.width * part.column_stride) {
      return copy_values(source, part.column_stride, target, rows * part.width);
    }
    for (int64_t y = 0; y < rows; ++y) {
      copy_values(source + y * part.row_stride, part.column_stride, target + y * part.width, part.width);
    }
  }

  const Pair<T>& pair_;
  bool can_shuffle_ = true;
  std::vector<Blend<Real>> rows_;
  std::vector<Strip> strips_;
  std::vector<Vec> stretched_;
};

template <class T>
void write_planes(const Forward& params, const std::vector<Pair<T>>& pairs) {
  const FeatureMap& joined = params.joined;
  const int64_t rows = joined.batch * joined.channels * joined.height;
  parallel_for(rows, ceil_div(kGrain, joined.width), [&](int64_t begin, int64_t end) {
    std::vector<PlaneResizer<T>> resizers(pairs.begin(), pairs.end());
    for (int64_t plane = begin / joined.height; plane * joined.height < end; ++plane) {
      const int channel = static_cast<int>(plane % joined.channels);
      size_t i = pairs.size() - 1;
      while (params.parts[i].first_channel > channel) --i;
      const int64_t top = plane * joined.height;
      resizers[i].write_rows(plane / joined.channels, channel - params.parts[i].first_channel,
                             std::max<int64_t>(begin - top, 0), std::min<int64_t>(end - top, joined.height));
    }
  });
}

}  // namespace

void run(const Forward& params, Context&) {
  dispatch_floating(params.dtype, [&]<class T>(T) {
    std::vector<Pair<T>> pairs;
    for (const Part& part : params.parts) pairs.emplace_back(params, part);
    params.channels_last ? write_channels_last(params.joined, pairs) : write_planes(params, pairs);
  });
}

}  // namespace fastdet::upsample
