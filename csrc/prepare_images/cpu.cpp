// A task makes a band of output rows, one for each lane of a vector. The vertical pass sums whole source rows. The band
// is then transposed, so that the horizontal pass also sums whole vectors, and transposed back into the output.
#include <vector>

#include "common/cpu.h"
#include "common/resample.h"
#include "prepare_images/prepare_images.h"

namespace fastdet::preparation {
namespace {

// The normalised taps of every output pixel along one axis.
template <class Real>
class TapTable {
 public:
  TapTable(int size, int resized_size) : starts_{0} {
    for (int output = 0; output < resized_size; ++output) {
      const Filter<Real> filter(output, size, resized_size);
      const Real inverse_total = 1 / filter.total();
      for (int pixel = filter.first; pixel < filter.end; ++pixel) {
        if (const Real weight = filter.weight(pixel); weight > 0) taps_.push_back({pixel, weight * inverse_total});
      }
      starts_.push_back(taps_.size());
    }
  }

  Taps<Real> operator[](int output) const {
    return {taps_.data() + starts_[output], taps_.data() + starts_[output + 1]};
  }

 private:
  std::vector<Tap<Real>> taps_;
  std::vector<size_t> starts_;
};

// Where a colour of a column lies in a row of `width` pixels.
struct RowOrder {
  int64_t colour_step, column_step;

  RowOrder(bool interleaved, int width, int channels = kColours)
      : colour_step(interleaved ? 1 : width), column_step(interleaved ? channels : 1) {}
};

// The compiler vectorises these loops where `step` is 1.
template <class Real>
FASTDET_INLINE void sum_rows(const uint8_t* source, int64_t row_stride, int64_t step, Taps<Real> taps,
                             Real* __restrict__ sums, int64_t count) {
  std::fill_n(sums, count, 0);
  for (size_t tap = 0; tap < taps.size(); tap += 2) {
    const Tap<Real> a = taps[tap], b = tap + 1 < taps.size() ? taps[tap + 1] : Tap<Real>{a.pixel, 0};
    const uint8_t *upper = source + a.pixel * row_stride, *lower = source + b.pixel * row_stride;
    for (int64_t i = 0; i < count; ++i) sums[i] += a.weight * upper[i * step] + b.weight * lower[i * step];
  }
}

template <class T>
class Resizer {
 public:
  using Real = Math<T>;
  static constexpr int kBand = simd::lanes<Real>;

  Resizer(const Params& params, int64_t index)
      : image_(params.images[index]),
        output_(params.output),
        normalization_(params.normalization.as<Real>()),
        jitter_(params.jitter.from(index)),
        rows_(image_.height, image_.resized_height),
        columns_(image_.width, image_.resized_width),
        interleaved_(image_.channel_stride == 1 && image_.column_stride == kColours) {
    output_.data = output_.at<T>(index);
  }

  // Two source bands and one output band.
  static int64_t scratch_size(int source_width, const FeatureMap& output) {
    return (int64_t{2} * kColours * source_width + int64_t{output.channels} * output.width) * kBand;
  }

  void make_band(int top, Real* scratch) const {
    const int64_t length = int64_t{kColours} * image_.width;
    Real *by_row = scratch, *by_column = by_row + length * kBand, *band = by_column + length * kBand;
    const int rows = std::clamp(image_.resized_height - top, 0, kBand);
    std::fill_n(band, int64_t{output_.channels} * output_.width * kBand, 0);
    if (rows > 0) {
      for (int row = 0; row < rows; ++row) resize_vertically(top + row, by_row + row * length);
      std::fill(by_row + rows * length, by_column, 0);
      copy_transposed(by_row, length, 1, kBand, length, by_column, kBand);
      resize_horizontally(by_column, top, rows, band);
    }
    store(band, top, std::min(kBand, output_.height - top));
  }

 private:
  void resize_vertically(int row, Real* sums) const {
    if (interleaved_) return sum_rows(image_.data, image_.row_stride, 1, rows_[row], sums, kColours * image_.width);
    for (int c = 0; c < kColours; ++c, sums += image_.width) {
      const uint8_t* plane = image_.data + c * image_.channel_stride;
      image_.column_stride == 1
          ? sum_rows(plane, image_.row_stride, 1, rows_[row], sums, image_.width)
          : sum_rows(plane, image_.row_stride, image_.column_stride, rows_[row], sums, image_.width);
    }
  }

  void resize_horizontally(const Real* by_column, int top, int rows, Real* band) const {
    const RowOrder from(interleaved_, image_.width), to(output_.channel_stride == 1, output_.width, output_.channels);
    const auto inside = simd::iota<Real>() < Real(rows);
    auto covered = inside;
    for (int row = 0; row < kBand; ++row) covered[row] = -jitter_.covers(1, top + row);
    for (int x = 0; x < image_.resized_width; ++x) {
      simd::Vec<Real> sums[kColours] = {};
      for (const Tap<Real> tap : columns_[x]) {
        for (int c = 0; c < kColours; ++c) {
          const Real* source = by_column + (tap.pixel * from.column_step + c * from.colour_step) * kBand;
          sums[c] = simd::fma(simd::broadcast(tap.weight), simd::load(source), sums[c]);
        }
      }
      if (jitter_.covers(0, x)) {
        simd::Vec<Real> changed[kColours] = {sums[0], sums[1], sums[2]};
        jitter_.apply<Real>(changed);
        for (int c = 0; c < kColours; ++c) sums[c] = covered ? changed[c] : sums[c];
      }
      for (int c = 0; c < kColours; ++c) {
        const simd::Vec<Real> values = sums[c] * normalization_.scale[c] + normalization_.shift[c];
        simd::store(band + (x * to.column_step + c * to.colour_step) * kBand, inside ? values : simd::Vec<Real>{});
      }
    }
  }

  void store(const Real* band, int top, int rows) const {
    const int planes = output_.channel_stride == 1 ? 1 : output_.channels;
    const int64_t length = int64_t{output_.channels} / planes * output_.width;
    for (int plane = 0; plane < planes; ++plane) {
      copy_transposed(band + plane * length * kBand, kBand, 1, length, rows, output_.at<T>(0, plane, top), length);
    }
  }

  Image image_;
  FeatureMap output_;
  Normalization<Real> normalization_;
  Jitter jitter_;
  TapTable<Real> rows_, columns_;
  bool interleaved_;
};

}  // namespace

void run(const Params& params, Context& context) {
  dispatch_floating(params.dtype, [&]<class T>(T) {
    std::vector<Resizer<T>> resizers;
    int widest = 0;
    for (size_t index = 0; index < params.images.size(); ++index) {
      resizers.emplace_back(params, index);
      widest = std::max(widest, params.images[index].width);
    }
    const int64_t bands = ceil_div(params.output.height, Resizer<T>::kBand), tasks = bands * params.output.batch;
    const int workers = std::min<int64_t>(thread_count(), tasks);
    const int64_t size = Resizer<T>::scratch_size(widest, params.output);
    Math<T>* scratch = context.scratch<Math<T>>(workers * size);
    parallel_tasks(tasks, workers, [&](int64_t task, int worker) {
      resizers[task / bands].make_band(task % bands * Resizer<T>::kBand, scratch + worker * size);
    });
  });
}

}  // namespace fastdet::preparation
