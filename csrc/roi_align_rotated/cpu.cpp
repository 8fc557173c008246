// A sample's four pixels are read or updated a vector of channels at a time, so NCHW tensors are transposed on the way
// in and out. In forward, a task owns a RoI. In backward, a task owns an image in a slice of the channels, and adds up
// its RoIs in order, so the sums do not depend on the number of threads.
#include "common/cpu.h"

#include "roi_align_rotated/roi_align_rotated.h"

namespace fastdet::rotated_roi {
namespace {

using simd::lanes, simd::Vec;

constexpr int kBinsAtOnce = 64;  // with 256 channels they stay in the L2 cache, beside their RoI's pixels
constexpr int kMaxSlice = 128, kPixelsPerTask = 512;
constexpr int64_t kValuesPerThread = 1 << 14;

// Copies a matrix, whose rows are `source_stride` apart, and turns its rows into columns if `transposes`.
template <class From, class To>
[[gnu::noinline]] void copy_matrix(const From* source, int64_t source_stride, To* target, int64_t target_stride,
                                   int64_t rows, int64_t columns, bool transposes) {
  constexpr int kLanes = lanes<From>;
  if (!transposes) {
    for (int64_t row = 0; row < rows; ++row, source += source_stride, target += target_stride) {
      for (int64_t at = 0; at < columns; at += kLanes)
        simd::store(target + at, simd::load(source + at, columns - at), columns - at);
    }
    return;
  }
  const int64_t whole_rows = rows - rows % kLanes, whole_columns = columns - columns % kLanes;
  for (int64_t left = 0; left < whole_columns; left += kLanes) {
    for (int64_t top = 0; top < whole_rows; top += kLanes) {
      Vec<From> square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = simd::load(source + (top + i) * source_stride + left);
      simd::transpose(square);
      for (int i = 0; i < kLanes; ++i) simd::store(target + (left + i) * target_stride + top, square[i]);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t at = row < whole_rows ? whole_columns : 0; at < columns; ++at) {
      target[at * target_stride + row] = static_cast<To>(source[row * source_stride + at]);
    }
  }
}

// Some channels of some consecutive pixels of a dense map, to move to or from rows of channels `stride` apart.
template <class T>
struct Part {
  const FeatureMap& map;
  bool is_channels_last;
  int64_t image, first_pixel, pixels;
  int first_channel, channels;

  T* start() const {
    return static_cast<T*>(map.data) + image * map.channels * map.pixels() +
           (is_channels_last ? first_pixel * map.channels + first_channel : first_channel * map.pixels() + first_pixel);
  }

  template <class To>
  void read(To* rows, int64_t stride) const {
    if (is_channels_last) return copy_matrix(start(), map.channels, rows, stride, pixels, channels, false);
    copy_matrix(start(), map.pixels(), rows, stride, channels, pixels, true);
  }

  void write(const Math<T>* rows, int64_t stride) const {
    copy_matrix(rows, stride, start(), is_channels_last ? map.channels : map.pixels(), pixels, channels,
                !is_channels_last);
  }
};

// The map with whole vectors of channels inside: itself if it is so already, or else a copy.
template <class T>
const T* channels_inside(const Params& params, int64_t stride, Context& context) {
  const FeatureMap& map = params.map;
  if (params.map_is_channels_last && stride == map.channels) return static_cast<const T*>(map.data);
  T* copy = context.scratch<T>(map.batch * map.pixels() * stride);
  const int64_t tasks = ceil_div(map.pixels(), kPixelsPerTask);
  parallel_for(map.batch * tasks, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t image = task / tasks, first = task % tasks * kPixelsPerTask;
      const int64_t pixels = std::min<int64_t>(kPixelsPerTask, map.pixels() - first);
      T* rows = copy + (image * map.pixels() + first) * stride;
      if (stride > map.channels) std::fill_n(rows, pixels * stride, T(0));
      Part<T>{map, params.map_is_channels_last, image, first, pixels, 0, map.channels}.read(rows, stride);
    }
  });
  return copy;
}

template <class T, class Real = Math<T>>
void forward(const Params& params, Context& context) {
  const FeatureMap& pooled = params.pooled;
  const int64_t stride = round_up(pooled.channels, lanes<T>), capacity = std::min(kBinsAtOnce, params.bins()) * stride;
  const T* pixels = channels_inside<T>(params, stride, context);
  const int workers = std::clamp<int64_t>(pooled.batch * params.bins() * stride / kValuesPerThread, 1, thread_count());
  Real* buffers = context.scratch<Real>(workers * capacity);
  parallel_tasks(pooled.batch, workers, [&](int64_t row, int worker) __attribute__((flatten)) {
    const Region<Real> region = region_of<Real>(params, row);
    const T* image = pixels + std::max(region.image, 0) * params.map.pixels() * stride;
    Real* sums = buffers + worker * capacity;
    for (int first = 0; first < params.bins(); first += kBinsAtOnce) {
      const int bins = std::min(kBinsAtOnce, params.bins() - first);
      for (int bin = 0; bin < bins; ++bin) {
        Real* sum = sums + bin * stride;
        std::fill_n(sum, stride, roi::filler<Real>(region.status));
        region.for_each_sample(params, first + bin, [sum, image, stride](const Taps<Real> taps) {
          for (int64_t at = 0; at < stride; at += lanes<T>) {
            Vec<T> total = simd::load(sum + at);
            for (int i = 0; i < 4; ++i) {
              total =
                  simd::fma(simd::load(image + taps.pixels[i] * stride + at), simd::broadcast(taps.weights[i]), total);
            }
            simd::store(sum + at, total);
          }
        });
      }
      Part<T>{pooled, params.pooled_is_channels_last, row, first, bins, 0, pooled.channels}.write(sums, stride);
    }
  });
}

template <class T, class Real = Math<T>>
void backward(const Params& params, Context& context) {
  const FeatureMap& map = params.map;
  const int wanted = ceil_div(thread_count(), map.batch);
  const int64_t stride = std::min(round_up(ceil_div(map.channels, wanted), lanes<T>), kMaxSlice);
  const int64_t slices = ceil_div(map.channels, stride), capacity = (map.pixels() + kBinsAtOnce) * stride;
  const int workers = std::min<int64_t>(map.batch * slices, thread_count());
  Real* buffers = context.scratch<Real>(workers * capacity);
  parallel_tasks(map.batch * slices, workers, [&](int64_t task, int worker) __attribute__((flatten)) {
    const int64_t image = task / slices;
    const int channel = task % slices * stride, channels = std::min<int>(stride, map.channels - channel);
    Real *sums = buffers + worker * capacity, *grads = sums + map.pixels() * stride;
    std::fill_n(sums, capacity, Real{0});
    for (int64_t row = 0; row < params.pooled.batch; ++row) {
      if (std::floor(static_cast<const Real*>(params.rois)[6 * row]) != image) continue;
      const Region<Real> region = region_of<Real>(params, row);
      for (int first = 0; first < params.bins() && !region.on_map.is_empty(); first += kBinsAtOnce) {
        const int bins = std::min(kBinsAtOnce, params.bins() - first);
        Part<T>{params.pooled, params.pooled_is_channels_last, row, first, bins, channel, channels}.read(grads, stride);
        for (int bin = 0; bin < bins; ++bin) {
          region.for_each_sample(
              params, first + bin, [sums, stride, grad = grads + bin * stride](const Taps<Real> taps) {
                for (int64_t at = 0; at < stride; at += lanes<T>) {
                  const Vec<T> given = simd::load(grad + at);
                  for (int i = 0; i < 4; ++i) {
                    Real* sum = sums + taps.pixels[i] * stride + at;
                    simd::store(sum, simd::fma(given, simd::broadcast(taps.weights[i]), simd::load(sum)));
                  }
                }
              });
        }
      }
    }
    Part<T>{map, params.map_is_channels_last, image, 0, map.pixels(), channel, channels}.write(sums, stride);
  });
}

}  // namespace

void run(const Forward& params, Context& context) {
  dispatch_floating(params.dtype, [&]<class T>(T) { forward<T>(params, context); });
}

void run(const Backward& params, Context& context) {
  dispatch_floating(params.dtype, [&]<class T>(T) { backward<T>(params, context); });
}

}  // namespace fastdet::rotated_roi
