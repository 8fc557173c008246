// RoIAlign's backward on the CPU. A task owns a band of rows of one map in a block of channels, and adds its RoIs' bins
// to a channels-last copy of it that stays in the cache. A pixel's terms come in the plan's order however the bands are
// cut, so sums repeat exactly.
#include "roi_align/plan.h"

namespace fastdet::roi {
namespace {

constexpr int kBlock = 64;               // channels
constexpr int64_t kBandBytes = 1 << 20;  // of sums: about a core's own cache
constexpr int kTileBins = 64;            // bins whose gradient is brought into channels-last order together

struct Band {
  int level;
  int64_t image;
  Range rows;
  int first_channel, channels;
};

template <int Vectors, class Real>
FASTDET_INLINE void add_vectors(const Real* values, const Footprint<Real>& footprint, Real* sums) {
  constexpr int kLanes = simd::lanes<Real>;
  simd::Vec<Real> held[Vectors];
#pragma GCC unroll 8
  for (int i = 0; i < Vectors; ++i) held[i] = simd::load(values + i * kLanes);
  footprint.for_each([&](int64_t offset, simd::Vec<Real> weight) {
#pragma GCC unroll 8
    for (int i = 0; i < Vectors; ++i) {
      Real* sum = sums + offset + i * kLanes;
      simd::store(sum, simd::fma(weight, held[i], simd::load(sum)));
    }
  });
}

// Adds `values` to each pixel of `footprint`, times its weight.
template <class Real>
FASTDET_INLINE void scatter(const Real* values, int count, const Footprint<Real>& footprint, Real* sums) {
  constexpr int kLanes = simd::lanes<Real>, kVectors = std::min(8, kBlock / kLanes);
  int i = 0;
  for (; i + kVectors * kLanes <= count; i += kVectors * kLanes) add_vectors<kVectors>(values + i, footprint, sums + i);
  for (; i + kLanes <= count; i += kLanes) add_vectors<1>(values + i, footprint, sums + i);
  for (; i < count; ++i) {
    footprint.for_each([&](int64_t offset, simd::Vec<Real> weight) { sums[offset + i] += weight[0] * values[i]; });
  }
}

template <class Real>
Taps<Real> within(Taps<Real> taps, Range range) {
  while (!taps.empty() && taps.front().pixel < range.begin) taps = taps.subspan(1);
  while (!taps.empty() && taps.back().pixel >= range.end) taps = taps.first(taps.size() - 1);
  return taps;
}

template <class T>
class BackwardPass {
  using Real = Math<T>;

 public:
  explicit BackwardPass(const Backward& params) : params_(params), grad_(params.pooled), plan_(params) {}

  void run(Context& context) {
    for (int level = params_.level_count; level-- > 0;) add_bands(level);  // coarse maps are the busiest: start there
    const int workers = static_cast<int>(std::min<int64_t>(thread_count(), bands_.size()));
    Real* sums = context.scratch<Real>(workers * band_size_);
    parallel_tasks(bands_.size(), workers,
                   [&](int64_t band, int worker) { sum(bands_[band], sums + worker * band_size_); });
  }

 private:
  void add_bands(int level) {
    const FeatureMap& map = params_.levels[level].map;
    if (map.is_empty()) return;
    const int64_t row_size = int64_t{map.width} * std::min(kBlock, map.channels);
    const int64_t for_cache = ceil_div(map.height * row_size * int64_t{sizeof(Real)}, kBandBytes);
    const int64_t for_threads = ceil_div(2 * thread_count(), map.batch * ceil_div(map.channels, kBlock));
    const int rows = static_cast<int>(ceil_div(map.height, std::max(for_cache, for_threads)));
    band_size_ = std::max(band_size_, round_up(rows * row_size, 16));
    for (int64_t image = 0; image < map.batch; ++image) {
      for (int channel = 0; channel < map.channels; channel += kBlock) {
        for (int y = 0; y < map.height; y += rows) {
          bands_.push_back(
              {level, image, {y, std::min(y + rows, map.height)}, channel, std::min(kBlock, map.channels - channel)});
        }
      }
    }
  }

  void sum(const Band& band, Real* sums) const {
    const FeatureMap& map = params_.levels[band.level].map;
    const int64_t pixels = int64_t{band.rows.end - band.rows.begin} * map.width;
    std::fill_n(sums, pixels * band.channels, Real{0});
    for (const int roi : plan_.on_map(band.level, band.image)) {
      if (plan_.region(roi).y.pixel_range(0, grad_.height).overlaps(band.rows)) add_roi(band, map.width, roi, sums);
    }
    T* target = map.at<T>(band.image, band.first_channel) + band.rows.begin * map.row_stride;
    if (params_.channels_last) {
      for (int64_t i = 0; i < pixels; ++i)
        copy_values(sums + i * band.channels, 1, target + i * map.channels, band.channels);
    } else {
      copy_transposed(sums, band.channels, 1, pixels, band.channels, target, map.pixels());
    }
  }

  void add_roi(const Band& band, int width, int roi, Real* sums) const {
    Range bin_rows{0, grad_.height};
    const auto misses = [&](int y) { return within(plan_.rows(roi, y), band.rows).empty(); };
    while (bin_rows.begin < bin_rows.end && misses(bin_rows.begin)) ++bin_rows.begin;
    while (bin_rows.begin < bin_rows.end && misses(bin_rows.end - 1)) --bin_rows.end;

    // A tile is several whole rows of bins where those follow each other in memory, and otherwise part of one row.
    const bool rows_join = grad_.row_stride == grad_.width * grad_.column_stride;
    const int across = std::min(grad_.width, kTileBins), down = rows_join ? kTileBins / across : 1;
    const int64_t row_size = int64_t{width} * band.channels;
    alignas(64) Real tile[kTileBins][kBlock];
    for (int top = bin_rows.begin; top < bin_rows.end; top += down) {
      for (int left = 0; left < grad_.width; left += across) {
        const int bottom = std::min(top + down, bin_rows.end), right = std::min(left + across, grad_.width);
        copy_transposed(grad_.at<T>(roi, band.first_channel, top, left), grad_.channel_stride, grad_.column_stride,
                        band.channels, (bottom - top) * (right - left), &tile[0][0], kBlock);
        for (int y = top, bin = 0; y < bottom; ++y) {
          const Taps<Real> rows = within(plan_.rows(roi, y), band.rows);
          for (int x = left; x < right; ++x, ++bin) {
            scatter<Real>(tile[bin], band.channels,
                          {rows, row_size, plan_.columns(roi, x), band.channels, band.rows.begin}, sums);
          }
        }
      }
    }
  }

  const Backward& params_;
  const FeatureMap& grad_;
  const Plan<Real> plan_;
  std::vector<Band> bands_;
  int64_t band_size_ = 0;
};

}  // namespace

void run(const Backward& params, Context& context) {
  dispatch_floating(params.dtype, [&]<class T>(T) { BackwardPass<T>(params).run(context); });
}

}  // namespace fastdet::roi
