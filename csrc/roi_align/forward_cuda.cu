// One launch for all levels. A block serves one RoI: it merges each bin's samples into taps in shared memory, and then
// each thread sums a group of channels of a bin. Bound by the cache's bandwidth.
#include <algorithm>

#include "common/channel_group.h"
#include "roi_align/roi_align.h"

namespace fastdet::roi {
namespace {

constexpr int kThreads = 256;
constexpr int kTableTaps = 1024;              // at 7 × 7 that is 73 a bin: every tap of a 500-pixel RoI
constexpr int kBlocksPerMultiprocessor = 16;  // with fewer RoIs than this, blocks share them

// Equal space for each row of bins, then for each column.
template <class Real>
struct Table {
  Tap<Real> taps[kTableTaps];
  int counts[kThreads];
};

// One axis of a RoI, read from the table. So many taps are visited in straight-line code, so that their loads overlap.
template <class Real, int Together>
struct ListedAxis {
  const Table<Real>& table;
  int first_list, capacity;

  template <class Visit>
  __device__ __forceinline__ void operator()(int bin, const Visit& visit) const {
    const Tap<Real>* taps = table.taps + (first_list + bin) * capacity;
    int left = table.counts[first_list + bin];
#pragma unroll 1
    for (; left > Together; left -= Together, taps += Together) visit_first<Together>(taps, visit);
    if (Together > 3 && left == 4) visit_first<4>(taps, visit);
    if (Together > 2 && left == 3) visit_first<3>(taps, visit);
    if (Together > 1 && left == 2) visit_first<2>(taps, visit);
    if (left == 1) visit_first<1>(taps, visit);
  }

  template <int Count, class Visit>
  static __device__ __forceinline__ void visit_first(const Tap<Real>* taps, const Visit& visit) {
#pragma unroll
    for (int i = 0; i < Count; ++i) visit(taps[i]);
  }
};

// The same taps, found afresh by each thread, for a RoI that overflows the table.
template <class Real>
struct WalkedAxis {
  Axis<Real> axis;

  template <class Visit>
  __device__ __forceinline__ void operator()(int bin, const Visit& visit) const {
    axis.for_each_tap(bin, {0, axis.size}, visit);
  }
};

// Returns whether this thread's list fitted.
template <class Real>
__device__ __forceinline__ bool fill_list(Table<Real>& table, const Region<Real>& region, int down, int capacity) {
  const int list = threadIdx.x;
  const Axis<Real> axis = list < down ? region.y : region.x;
  int count = 0;
  axis.for_each_tap(list < down ? list : list - down, {0, axis.size}, [&](Tap<Real> tap) {
    if (count < capacity) table.taps[list * capacity + count] = tap;
    ++count;
  });
  table.counts[list] = count;
  return count <= capacity;
}

// Neighbouring threads take neighbouring channels for a channels-last output, and otherwise neighbouring bins.
template <class T, bool Packed, class Rows, class Columns>
__device__ __forceinline__ void pool(const Params& params, const Region<Math<T>>& region, Rows rows, Columns columns) {
  using Group = ChannelGroup<T, Packed>;
  const FeatureMap &map = params.levels[region.level].map, &pooled = params.pooled;
  const unsigned groups = Group::count(map.channels), bins = pooled.height * pooled.width;
  const bool channels_last = Packed || params.channels_last;
  const unsigned inner = channels_last ? groups : bins;
  for (unsigned item = blockIdx.y * kThreads + threadIdx.x; item < groups * bins; item += gridDim.y * kThreads) {
    const unsigned fast = item % inner, slow = item / inner, bin = channels_last ? slow : fast;
    const int channel = (channels_last ? fast : slow) * Group::kSize, y = bin / pooled.width, x = bin % pooled.width;
    Group group;
#pragma unroll
    for (int i = 0; i < Group::kSize; ++i) group.sums[i] = filler<Math<T>>(region.status);
    rows(y, [&](Tap<Math<T>> row) {
      const T* line = map.at<T>(region.image, channel, row.pixel);
      columns(x, [&](Tap<Math<T>> column) {
        group.add(row.weight * column.weight, line + column.pixel * map.column_stride, map, channel);
      });
    });
    group.store(pooled.at<T>(blockIdx.x, channel, y, x), pooled, channel);
  }
}

template <class T, bool Packed>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 3) pool_kernel(const Params params) {
  using Real = Math<T>;
  Table<Real>& table = shared_memory<Table<Real>>();
  const Region<Real> region = region_of<Real>(params, blockIdx.x);
  const int down = params.pooled.height, lists = down + params.pooled.width, capacity = kTableTaps / lists;
  bool fits = lists <= kThreads;
  if (fits && static_cast<int>(threadIdx.x) < lists) fits = fill_list(table, region, down, capacity);
  if (__syncthreads_and(fits)) {
    pool<T, Packed>(params, region, ListedAxis<Real, 1>{table, 0, capacity},
                    ListedAxis<Real, Packed ? 4 : 2>{table, down, capacity});
  } else {
    pool<T, Packed>(params, region, WalkedAxis<Real>{region.y}, WalkedAxis<Real>{region.x});
  }
}

template <class T, bool Packed>
void launch_pool(const Params& params, Context& context) {
  const FeatureMap& pooled = params.pooled;
  const int64_t items = ChannelGroup<T, Packed>::count(pooled.channels) * pooled.pixels();
  const int64_t to_fill = ceil_div(context.multiprocessors * kBlocksPerMultiprocessor, pooled.batch);
  const dim3 grid(blocks_for(pooled.batch, 1), static_cast<unsigned>(std::min(to_fill, ceil_div(items, kThreads))));
  launch(context, pool_kernel<T, Packed>, grid, kThreads, sizeof(Table<Math<T>>), params);
}

}  // namespace

void run(const Forward& params, Context& context) {
  dispatch_floating(params.dtype, [&](auto type) {
    using T = decltype(type);
    bool packed = params.channels_last;
    for (int i = 0; i < params.level_count; ++i) packed &= params.levels[i].map.has_channel_packs<T>();
    packed ? launch_pool<T, true>(params, context) : launch_pool<T, false>(params, context);
  });
}

}  // namespace fastdet::roi
