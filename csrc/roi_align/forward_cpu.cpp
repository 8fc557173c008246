// RoIAlign's forward on the CPU. A task owns some RoIs of one map in a block of channels, so each output has one
// writer. A bin is a weighted sum of a few pixels, with vectors along the channels. Where channels are not innermost, a
// block of them is first transposed into a channels-last plane, unless its RoIs read too little of it to repay that.
//
// An NCHW output is pooled into a tile of bins and transposed back. It is written in scattered pieces, one for each RoI
// and block, so a large one takes non-temporal stores.
#include "common/streaming.h"
#include "roi_align/plan.h"

namespace fastdet::roi {
namespace {

constexpr int kBlock = 32;        // channels of a transposed plane
constexpr int kWideBlock = 64;    // ... where it is read often: up to 15% faster there, and 20% slower elsewhere
constexpr int kWideReads = 16;    // reads of the average pixel that count as often
constexpr int kRun = 8;           // RoIs in a task that transposes nothing
constexpr int kTileBins = 64;     // bins that are transposed together into an NCHW output
constexpr int kReadsToPixel = 2;  // a strided read took 1.4 ns, and transposing a value 0.7 ns
constexpr int64_t kStreamedBytes = 16 << 20;  // a smaller output may stay in the cache for whatever reads it next
constexpr int kStreamedBins = 1024;           // bounds the buffer in which a piece is put together
// Adjoining rows are transposed together, up to so many pixels: 8% faster with AVX-512, but slower with AVX2.
constexpr int kRunPixels = simd::kBytes == 64 ? 2048 : 1;

// Some RoIs of one map, and some of their channels.
struct Task {
  std::span<const int> rois;
  int first_channel, channels;
  bool transposes;
};

template <class T>
class Pooler {
  using Real = Math<T>;
  static constexpr int kLanes = simd::lanes<T>, kVectors = 4;

 public:
  explicit Pooler(const Forward& params) : params_(params), pooled_(params.pooled), plan_(params) {}

  void run(Context& context) {
    if (!params_.channels_last) touch_output();
    fill_other_rows();
    for (std::span<const int> rest = plan_.sorted(); !rest.empty();) {
      const Region<Real>& region = plan_.region(rest[0]);
      const std::span<const int> rois = plan_.on_map(region.level, region.image);
      add_tasks(params_.levels[region.level].map, rois);
      rest = rest.subspan(rois.size());
    }
    const int workers = static_cast<int>(std::min<int64_t>(thread_count(), tasks_.size()));
    const bool streams = !params_.channels_last && pooled_.pixels() <= kStreamedBins &&
                         output_size() * int64_t{sizeof(T)} >= kStreamedBytes;
    const int64_t piece_size = streams ? kWideBlock * pooled_.pixels() : 0;
    T* planes = context.scratch<T>(workers * (plane_size_ + piece_size));
    T* pieces = planes + workers * plane_size_;
    parallel_tasks(tasks_.size(), workers, [&](int64_t task, int worker) {
      pool(tasks_[task], planes + worker * plane_size_, streams ? pieces + worker * piece_size : nullptr);
    });
  }

 private:
  int64_t output_size() const { return pooled_.batch * pooled_.channels * pooled_.pixels(); }

  // Divides among the threads the page faults of a fresh output. Threads walk the same RoIs at once, and would each
  // clear every page.
  void touch_output() const {
    constexpr int64_t kHugePage = (2 << 20) / sizeof(T);
    parallel_for(output_size() / kHugePage, 2, [&](int64_t begin, int64_t end) {
      for (int64_t page = begin; page < end; ++page) pooled_.at<T>(0)[page * kHugePage] = T{};
    });
  }

  void fill_other_rows() const {
    for (int roi = 0; roi < pooled_.batch; ++roi) {
      const Status status = plan_.region(roi).status;
      if (status == Status::kValid) continue;
      std::fill_n(pooled_.at<T>(roi), pooled_.channels * pooled_.pixels(), static_cast<T>(filler<Real>(status)));
    }
  }

  void add_tasks(const FeatureMap& map, std::span<const int> rois) {
    double reads = 0;
    for (const int roi : rois) reads += plan_.reads(roi);
    const bool is_strided = map.channel_stride != 1 && map.channels >= kLanes && !map.is_empty();
    const double gain = is_strided ? reads * kReadsToPixel / map.pixels() : 0;
    const bool transposes = gain >= 1;
    const bool is_wide = transposes && reads >= kWideReads * map.pixels() && sizeof(T) < 8;
    const int block = is_wide ? kWideBlock : transposes || !params_.channels_last ? kBlock : map.channels;
    size_t run = kRun;
    if (transposes) {
      // Threads that outnumber the blocks divide a block's RoIs, each with a plane of its own.
      const double tasks_per_block = std::min<double>(ceil_div(thread_count(), ceil_div(map.channels, block)), gain);
      run = ceil_div(rois.size(), static_cast<size_t>(tasks_per_block));
      plane_size_ = std::max(plane_size_, map.pixels() * std::min(block, map.channels));
    }
    for (int channel = 0, count; channel < map.channels; channel += count) {
      count = std::min(block, map.channels - channel);
      const int rest = map.channels - channel - count;
      if (rest > 0 && rest < kLanes) count -= kLanes;  // so that the last block fills a vector
      for (size_t i = 0; i < rois.size(); i += run) {
        tasks_.push_back({rois.subspan(i, std::min(run, rois.size() - i)), channel, count, transposes});
      }
    }
  }

  // `piece` is null unless the output is streamed.
  void pool(const Task& task, T* plane, T* piece) const {
    const Region<Real>& region = plan_.region(task.rois[0]);
    FeatureMap map = params_.levels[region.level].map;
    map.data = map.at<T>(region.image, task.first_channel);
    map.channels = task.channels;
    if (task.transposes) map = transposed(map, plane);
    for (const int roi : task.rois) {
      T* target = pooled_.at<T>(roi, task.first_channel);
      if (params_.channels_last) {
        write_channels_last(map, roi, target);
      } else {
        write_planes(map, roi, piece ? piece : target);
        if (piece) copy_streaming(target, piece, map.channels * pooled_.pixels() * sizeof(T));
      }
    }
    if (piece) finish_streaming();
  }

  static FeatureMap transposed(const FeatureMap& map, T* plane) {
    const int64_t row_size = int64_t{map.width} * map.channels;
    const int band = map.row_stride == map.width * map.column_stride ? ceil_div(kRunPixels, map.width) : 1;
    for (int y = 0; y < map.height; y += band) {
      const int64_t pixels = std::min(band, map.height - y) * map.width;
      copy_transposed(map.at<T>(0, 0, y), map.channel_stride, map.column_stride, map.channels, pixels,
                      plane + y * row_size, map.channels);
    }
    return {plane, 1, map.channels, map.height, map.width, 0, 1, row_size, map.channels};
  }

  // Bins [begin, end) of one row of bins, `step` apart in `target`. Every path sums a column of pixels at a time, and
  // so rounds alike.
  template <class To>
  void pool_bins(const FeatureMap& map, int roi, int y, int begin, int end, To* target, int64_t step) const {
    const Taps<Real> rows = plan_.rows(roi, y);
    if (map.channel_stride == 1 && map.channels % (kVectors * kLanes) == 0) {
      if (rows.size() == 2) return pool_bins_unrolled<2>(map, roi, rows, begin, end, target, step);
      if (rows.size() == 3) return pool_bins_unrolled<3>(map, roi, rows, begin, end, target, step);
      if (rows.size() == 4) return pool_bins_unrolled<4>(map, roi, rows, begin, end, target, step);
    }
    for (int x = begin; x < end; ++x, target += step) {
      weighted_sum(map.at<T>(0), map.channel_stride, {plan_.columns(roi, x), map.column_stride, rows, map.row_stride},
                   target, map.channels);
    }
  }

  // For the usual few rows of pixels, whose addresses and weights then stay in registers.
  template <int Rows, class To>
  FASTDET_INLINE void pool_bins_unrolled(const FeatureMap map, int roi, Taps<Real> rows, int begin, int end, To* target,
                                         int64_t step) const {
    const T* sources[Rows];
    simd::Vec<T> weights[Rows];
    for (int r = 0; r < Rows; ++r) {
      sources[r] = map.at<T>(0, 0, rows[r].pixel);
      weights[r] = simd::broadcast(rows[r].weight);
    }
    for (int x = begin; x < end; ++x, target += step) {
      const Taps<Real> columns = plan_.columns(roi, x);
      for (int channel = 0; channel < map.channels; channel += kVectors * kLanes) {
        simd::Vec<T> sums[kVectors] = {};
        for (const Tap<Real>& column : columns) {
          const int64_t offset = column.pixel * map.column_stride + channel;
#pragma GCC unroll 4
          for (int r = 0; r < Rows; ++r) {
            const simd::Vec<T> weight = weights[r] * column.weight;
#pragma GCC unroll 4
            for (int i = 0; i < kVectors; ++i) {
              sums[i] = simd::fma(weight, simd::load(sources[r] + offset + i * kLanes), sums[i]);
            }
          }
        }
#pragma GCC unroll 4
        for (int i = 0; i < kVectors; ++i) simd::store(target + channel + i * kLanes, sums[i]);
      }
    }
  }

  void write_channels_last(const FeatureMap& map, int roi, T* target) const {
    const int64_t step = pooled_.channels;
    for (int y = 0; y < pooled_.height; ++y, target += pooled_.width * step) {
      pool_bins(map, roi, y, 0, pooled_.width, target, step);
    }
  }

  void write_planes(const FeatureMap& map, int roi, T* target) const {
    alignas(64) Real tile[kTileBins][kWideBlock];
    const int64_t bins = pooled_.pixels();
    int y = 0, x = 0;
    for (int64_t first = 0; first < bins; first += kTileBins) {
      const int count = static_cast<int>(std::min<int64_t>(kTileBins, bins - first));
      for (int i = 0; i < count;) {
        const int run = std::min(count - i, pooled_.width - x);
        pool_bins(map, roi, y, x, x + run, tile[i], kWideBlock);
        i += run, x += run;
        if (x == pooled_.width) x = 0, ++y;
      }
      // The 49th of 7×7 bins is not worth a square of vectors.
      const int squared = count - (count % kLanes == 1);
      copy_transposed(&tile[0][0], kWideBlock, 1, squared, squared ? map.channels : 0, target + first, bins);
      if (squared == count) continue;
      for (int j = 0; j < map.channels; ++j) target[j * bins + first + squared] = static_cast<T>(tile[squared][j]);
    }
  }

  const Forward& params_;
  const FeatureMap& pooled_;
  const Plan<Real> plan_;
  std::vector<Task> tasks_;
  int64_t plane_size_ = 0;
};

}  // namespace

void run(const Forward& params, Context& context) {
  dispatch_floating(params.dtype, [&]<class T>(T) { Pooler<T>(params).run(context); });
}

}  // namespace fastdet::roi
