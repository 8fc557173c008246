// A bin is a weighted sum of a few pixels, with vectors along the channels. Where channels are not innermost, a block
// of them is first transposed into a channels-last plane, unless its RoIs read too little of it to repay that.
// An NCHW output is written a block of channels at a time, so in scattered pieces, each prefetched a RoI ahead.
#include "roi_align/plan.h"

namespace fastdet::roi {
namespace {

constexpr int kBlock = 32;        // channels of a transposed plane
constexpr int kWideBlock = 64;    // ... where it is read often: up to 15% faster there, and 20% slower elsewhere
constexpr int kWideReads = 16;    // reads of the average pixel that count as often
constexpr int kRun = 8;           // RoIs in a task that transposes nothing
constexpr int kTileBins = 64;     // bins that are transposed together into an NCHW output
constexpr int kReadsToPixel = 2;  // a strided read took 1.4 ns, and transposing a value 0.7 ns

// Some RoIs of one map, and some of their channels.
struct Task {
  std::span<const int> rois;
  int first_channel, channels;
  bool transposes;
};

template <class T>
class Pooler {
  using Real = Math<T>;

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
    T* planes = context.scratch<T>(workers * plane_size_);
    parallel_tasks(tasks_.size(), workers,
                   [&](int64_t task, int worker) { pool(tasks_[task], planes + worker * plane_size_); });
  }

 private:
  // Shares out the page faults of a fresh output. Threads walk the same RoIs at once, and would each clear every page.
  void touch_output() const {
    constexpr int64_t kHugePage = (2 << 20) / sizeof(T);
    parallel_for(pooled_.batch * pooled_.channels * pooled_.pixels() / kHugePage, 2, [&](int64_t begin, int64_t end) {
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
    const bool is_strided = map.channel_stride != 1 && map.channels >= simd::lanes<T> && !map.is_empty();
    const double repays = is_strided ? reads * kReadsToPixel / map.pixels() : 0;
    const bool transposes = repays >= 1;
    const bool is_wide = transposes && reads >= kWideReads * map.pixels() && sizeof(T) < 8;
    const int block = is_wide ? kWideBlock : transposes || !params_.channels_last ? kBlock : map.channels;
    size_t run = kRun;
    if (transposes) {
      // Threads that outnumber the blocks share a block's RoIs, each with a plane of its own.
      const double shares = std::min<double>(ceil_div(thread_count(), ceil_div(map.channels, block)), repays);
      run = ceil_div(rois.size(), static_cast<size_t>(shares));
      plane_size_ = std::max(plane_size_, map.pixels() * std::min(block, map.channels));
    }
    for (int channel = 0, count; channel < map.channels; channel += count) {
      count = std::min(block, map.channels - channel);
      const int rest = map.channels - channel - count;
      if (rest > 0 && rest < simd::lanes<T>) count -= simd::lanes<T>;  // so that the last block fills a vector
      for (size_t i = 0; i < rois.size(); i += run) {
        tasks_.push_back({rois.subspan(i, std::min(run, rois.size() - i)), channel, count, transposes});
      }
    }
  }

  void pool(const Task& task, T* plane) const {
    const Region<Real>& region = plan_.region(task.rois[0]);
    FeatureMap map = params_.levels[region.level].map;
    map.data = map.at<T>(region.image, task.first_channel);
    map.channels = task.channels;
    if (task.transposes) map = transposed(map, plane);
    for (size_t i = 0; i < task.rois.size(); ++i) {
      const int roi = task.rois[i], next = task.rois[std::min(i + 1, task.rois.size() - 1)];
      T* target = pooled_.at<T>(roi, task.first_channel);
      if (params_.channels_last) {
        write_channels_last(map, roi, target);
      } else {
        write_planes(map, roi, target, pooled_.at<T>(next, task.first_channel));
      }
    }
  }

  static FeatureMap transposed(const FeatureMap& map, T* plane) {
    const int64_t row_size = int64_t{map.width} * map.channels;
    for (int y = 0; y < map.height; ++y) {
      copy_transposed(map.at<T>(0, 0, y), map.channel_stride, map.column_stride, map.channels, map.width,
                      plane + y * row_size, map.channels);
    }
    return {plane, 1, map.channels, map.height, map.width, 0, 1, row_size, map.channels};
  }

  template <class To>
  FASTDET_INLINE void pool_bin(const FeatureMap& map, int roi, int y, int x, To* target) const {
    weighted_sum(map.at<T>(0), map.channel_stride,
                 {plan_.rows(roi, y), map.row_stride, plan_.columns(roi, x), map.column_stride}, target, map.channels);
  }

  void write_channels_last(const FeatureMap& map, int roi, T* target) const {
    for (int y = 0; y < pooled_.height; ++y) {
      for (int x = 0; x < pooled_.width; ++x, target += pooled_.channels) pool_bin(map, roi, y, x, target);
    }
  }

  void write_planes(const FeatureMap& map, int roi, T* target, const T* next_target) const {
    alignas(64) Real tile[kTileBins][kWideBlock];
    const int64_t bins = pooled_.pixels();
    int y = 0, x = 0;
    for (int64_t first = 0; first < bins; first += kTileBins) {
      const int count = static_cast<int>(std::min<int64_t>(kTileBins, bins - first));
      for (int i = 0; i < count; ++i, next_target += map.channels) {
        for (int j = 0; j < map.channels; j += 64 / sizeof(T)) __builtin_prefetch(next_target + j, 1, 2);
        pool_bin(map, roi, y, x, tile[i]);
        if (++x == pooled_.width) x = 0, ++y;
      }
      copy_transposed(&tile[0][0], kWideBlock, 1, count, map.channels, target + first, bins);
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
