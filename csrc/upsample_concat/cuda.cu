// Resizing and concatenation on the GPU, in one launch each way for up to 16 parts. Every part has its own range of
// blocks. A thread owns a few channels of one column of the map that is written, and walks down a strip of its rows.
// Resizing is separable, and bound by bandwidth.
//
// Backward is a gather: each input pixel adds the gradients of the output pixels that read it. At a large scale that
// would leave a few threads with long loops, so there, and where channels are not packed, a block sums a tile through
// shared memory (`gather_tile`). There are no atomics and the terms have a fixed order, so the result is deterministic.
#include <algorithm>

#include "common/shared_packs.h"
#include "upsample_concat/column_cuda.h"
#include "upsample_concat/upsample_concat.h"

namespace fastdet::upsample {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxParts = 16;                   // in one launch, whose arguments must fit 4 KB
constexpr int kCopySteps = 4;                   // loads that a copying thread has in flight
constexpr int kHeldTaps = 4;                    // joined columns that read one column of a part, when the size doubles
constexpr int kRowsAhead = 4;                   // the same for a thread that sums a column
constexpr int kMaxStrip = 16;                   // rows
constexpr int kStagedBytes = 128;               // for each thread of a tile, which bounds the rows of its strips
constexpr int kThreadsPerMultiprocessor = 512;  // strips are cut shorter until there are so many threads

// In a tiled backward pass, a block writes `width` columns of a part in `groups` groups of channels.
struct Tiling {
  unsigned groups, width;
  unsigned group_tiles;
  unsigned columns;  // of the joined map, that a block reads at a time
};

// A part's work in one image is `strips` strips of the map that is written. Unless it is tiled, a strip has `items`
// threads.
template <class T>
struct Job {
  FeatureMap source, target;
  Resize<Math<T>> y, x;
  int64_t items;
  Tiling tiling;
  unsigned first_block, blocks_per_strip, strips;
  int strip_height;
  bool is_copy, is_tiled;
  bool is_flat;  // a copy of one aligned run for each image
};

template <class T>
struct Jobs {
  Job<T> list[kMaxParts];
  int count;
  bool channels_last;
};

struct Place {
  int x, group;
};

// Neighbouring threads take neighbouring channels in channels-last, and otherwise neighbouring columns.
template <class Index>
__device__ __forceinline__ Place place_of(Index item, bool channels_last, unsigned groups, unsigned width) {
  const unsigned inner = channels_last ? groups : width, outer = item / inner;
  const int slow = outer, fast = static_cast<unsigned>(item) - outer * inner;
  return channels_last ? Place{slow, fast} : Place{fast, slow};
}

template <class Real>
__device__ __forceinline__ Real mix(Real low, Real high, Real fraction) {
  return (1 - fraction) * low + fraction * high;
}

template <class T>
__device__ __forceinline__ void copy_run(const T* source, T* target, int64_t size, int64_t block) {
  constexpr int kPack = 16 / sizeof(T), kStep = kThreads * kPack;
  const int64_t first = block * kCopySteps * kStep + threadIdx.x * kPack;
  uint4 packs[kCopySteps];
#pragma unroll
  for (int i = 0; i < kCopySteps; ++i) {
    if (first + i * kStep < size) packs[i] = *reinterpret_cast<const uint4*>(source + first + i * kStep);
  }
#pragma unroll
  for (int i = 0; i < kCopySteps; ++i) {
    if (first + i * kStep < size) __stwb(reinterpret_cast<uint4*>(target + first + i * kStep), packs[i]);
  }
}

template <class Column>
__device__ __forceinline__ void copy_rows(const Column& source, const Column& target, int first, int last) {
  for (int y = first; y < last; y += kCopySteps) {
    typename Column::Stored rows[kCopySteps];
#pragma unroll
    for (int i = 0; i < kCopySteps; ++i) {
      if (y + i < last) rows[i] = source.load(y + i);
    }
#pragma unroll
    for (int i = 0; i < kCopySteps; ++i) {
      if (y + i < last) target.store(y + i, rows[i]);
    }
  }
}

// Forward. `source` stands on column 0, and `target` on column `x`.
template <class T, class Column>
__device__ __forceinline__ void resize_rows(const Job<T>& job, const Column& source, const Column& target, int x,
                                            int first, int last) {
  using Sums = typename Column::Sums;
  const Blend<Math<T>> across = job.x.blend(x);
  const Column left = source.moved(across.low), right = source.moved(across.high);
  const auto resized_row = [&](int y) {
    const typename Column::Stored a = left.load(y), b = right.load(y);
    Sums row;
#pragma unroll
    for (int i = 0; i < Column::kSize; ++i) row[i] = mix<Math<T>>(a[i], b[i], across.fraction);
    return row;
  };

  const Resize<Math<T>> rows = job.y;
  Blend<Math<T>> down = rows.blend(first);
  Sums upper = resized_row(down.low), lower = resized_row(down.high);
  for (int y = first;;) {
    Sums row;
#pragma unroll
    for (int i = 0; i < Column::kSize; ++i) row[i] = mix(upper[i], lower[i], down.fraction);
    target.store(y, Column::rounded(row));
    if (++y == last) return;
    const Blend<Math<T>> next = rows.blend(y);
    if (next.low != down.low) {
      upper = next.low == down.high ? lower : resized_row(next.low);
      lower = resized_row(next.high);
    }
    down = next;
  }
}

// A term with no weight is left out, so that an infinity or a NaN reaches only the pixels that it was made from.
template <class Sums, class Real, class Values>
__device__ __forceinline__ void add(Sums& sums, Real weight, const Values& values) {
#pragma unroll
  for (int i = 0; i < static_cast<int>(sizeof(Sums) / sizeof(Real)); ++i) {
    sums[i] = weight != 0 ? sums[i] + weight * static_cast<Real>(values[i]) : sums[i];
  }
}

template <class T, bool Packed>
struct GatherShared {
  using Sums = typename Column<T, Packed>::Sums;
  static constexpr int kRows = kStagedBytes / sizeof(Sums);

  Math<T> column_weights[2][kThreads];  // of each joined column, in its low and its high column of the part
  int starts[kThreads];                 // `first_output` of the tile's columns, and of one more on each side
  SharedPacks<Math<T>, Column<T, Packed>::kSize, kThreads> staged[kRows];
};

// A blend's weights in its low and its high pixel.
template <class Real>
__device__ __forceinline__ Pack<Real, 2> blend_weights(const Blend<Real>& blend) {
  return blend.high > blend.low ? Pack<Real, 2>{1 - blend.fraction, blend.fraction} : Pack<Real, 2>{1, 0};
}

// Backward in packs, where the size at most doubles: the part's own columns are then threads enough, and need no
// barrier. Each joined row is summed across, and then added to the two rows that it was made from. The order of the
// terms does not depend on the strips. On five simulated Volta SMs, from 19 pixels to 38 this takes 39k cycles and
// `gather_tile` 47k. From 10, they take 55k and 44k.
template <class T, class Column>
__device__ __forceinline__ void gather_rows(const Job<T>& job, const Column& source, const Column& target, int x,
                                            int first, int last) {
  using Sums = typename Column::Sums;
  const Resize<Math<T>> rows = job.y, columns = job.x;
  int left = columns.first_output(x - 1);
  const int right = columns.first_output(x + 1);
  while (left < right && columns.weight(left, x) == 0) ++left;
  Math<T> weights[kHeldTaps];
  Column taps[kHeldTaps];
#pragma unroll
  for (int i = 0; i < kHeldTaps; ++i) {
    weights[i] = left + i < right ? columns.weight(left + i, x) : 0;
    taps[i] = source.moved(left + i < right ? left + i : 0);
  }

  Sums upper{}, lower{};  // of rows y and y + 1
  int y = first - 1;
  const auto finish_rows_above = [&](int row) {
#pragma unroll 1
    for (; y < row; ++y) {
      if (y >= first) target.store(y, Column::rounded(upper));
      upper = lower, lower = {};
    }
  };
  for (int row = rows.first_output(y), end = left < right ? rows.first_output(last) : 0; row < end; ++row) {
    typename Column::Stored grads[kHeldTaps];
#pragma unroll
    for (int i = 0; i < kHeldTaps; ++i) grads[i] = taps[i].load(row);
    const Blend<Math<T>> down = rows.blend(row);
    finish_rows_above(down.low);
    Sums sums{};
#pragma unroll
    for (int i = 0; i < kHeldTaps; ++i) add(sums, weights[i], grads[i]);
#pragma unroll 2
    for (int column = left + kHeldTaps; column < right; ++column) {
      add(sums, columns.weight(column, x), source.moved(column).load(row));
    }
    add(upper, blend_weights(down)[0], sums);
    add(lower, blend_weights(down)[1], sums);
  }
  finish_rows_above(last);
}

// Sums a column of the joined map into rows [first, last) of the part, and stages them in this thread's place.
template <class Real, class Column, class Staged>
__device__ __forceinline__ void sum_down(const Resize<Real> rows, const Column& source, int first, int last,
                                         Staged* staged) {
  typename Column::Sums upper{}, lower{};  // of rows y and y + 1
  int y = first - 1;
  const auto finish_rows_above = [&](int row) {
#pragma unroll 1
    for (; y < row; ++y) {
      if (y >= first) staged[y - first].store(threadIdx.x, upper);
      upper = lower, lower = {};
    }
  };
  for (int row = rows.first_output(y), end = rows.first_output(last); row < end; row += kRowsAhead) {
    typename Column::Stored grads[kRowsAhead];
#pragma unroll
    for (int i = 0; i < kRowsAhead; ++i) grads[i] = source.load(min(row + i, end - 1));
#pragma unroll
    for (int i = 0; i < kRowsAhead; ++i) {
      if (row + i >= end) break;
      const Blend<Real> down = rows.blend(row + i);
      finish_rows_above(down.low);
      add(upper, blend_weights(down)[0], grads[i]);
      add(lower, blend_weights(down)[1], grads[i]);
    }
  }
  finish_rows_above(last);
}

// Backward, at larger scales or with no packs. The block sums the joined map's columns down into shared memory, and
// then sums those across. The order of the terms does not depend on the tiling. A tile that reads more than
// `tiling.columns` columns takes them in several passes, and then has at most one result for each thread.
template <class T, bool Packed>
__device__ __forceinline__ void gather_tile(const Job<T>& job, bool channels_last, unsigned image, unsigned tile,
                                            int first, int last) {
  using Column = upsample::Column<T, Packed>;
  auto& shared = shared_memory<GatherShared<T, Packed>>();
  const Tiling tiling = job.tiling;
  const Resize<Math<T>> columns = job.x;
  const int thread = threadIdx.x, left = tile / tiling.group_tiles * tiling.width;
  const int first_group = tile % tiling.group_tiles * tiling.groups;
  const unsigned width = min(static_cast<int>(tiling.width), columns.inputs - left);
  const unsigned groups = min(static_cast<int>(tiling.groups), Column::groups(job.target.channels) - first_group);
  if (threadIdx.x < width + 2) shared.starts[thread] = columns.first_output(left - 1 + thread);

  const Place own = place_of(threadIdx.x, channels_last, tiling.groups, tiling.columns);
  const int column_step = channels_last ? tiling.groups : 1, group_step = channels_last ? 1 : tiling.columns;
  typename Column::Sums sums;
  const int begin = columns.first_output(left - 1), end = columns.first_output(left + width);
  for (int from = begin;; from += tiling.columns) {
    const int to = min(from + static_cast<int>(tiling.columns), end);
    if (from + own.x < to && own.group < static_cast<int>(groups)) {
      const Column source = Column(job.source, image, first_group + own.group).moved(from + own.x);
      sum_down(job.y, source, first, last, shared.staged);
    }
    if (from + thread < to) {
      const Pack<Math<T>, 2> column_weights = blend_weights(columns.blend(from + thread));
      shared.column_weights[0][thread] = column_weights[0], shared.column_weights[1][thread] = column_weights[1];
    }
    __syncthreads();
    for (unsigned item = thread; item < (last - first) * width * groups; item += kThreads) {
      const unsigned row = item / (width * groups);
      const Place at = place_of(item - row * width * groups, channels_last, groups, width);
      const int middle = shared.starts[at.x + 1] - from, stop = min(shared.starts[at.x + 2], to) - from;
      if (from == begin) sums = {};
#pragma unroll 2
      for (int i = max(shared.starts[at.x] - from, 0); i < stop; ++i) {
        add(sums, shared.column_weights[i < middle][i],
            shared.staged[row].load(at.group * group_step + i * column_step));
      }
      if (to < end) continue;
      Column(job.target, image, first_group + at.group).moved(left + at.x).store(first + row, Column::rounded(sums));
    }
    if (to == end) return;
    __syncthreads();
  }
}

template <class T, bool Packed, bool IsBackward>
__global__ void __launch_bounds__(kThreads, IsBackward ? 2 : 0) strip_kernel(const Jobs<T> jobs) {
  using Column = upsample::Column<T, Packed>;
  int index = 0;
  while (index + 1 < jobs.count && jobs.list[index + 1].first_block <= blockIdx.x) ++index;
  const Job<T>& job = jobs.list[index];
  const FeatureMap &from = job.source, &to = job.target;
  const unsigned block = blockIdx.x - job.first_block, strip = block / job.blocks_per_strip;
  const unsigned block_in_strip = block - strip * job.blocks_per_strip;
  if (!Packed && job.is_flat) {
    return copy_run(from.at<T>(strip), to.at<T>(strip), to.channels * to.channel_stride, block_in_strip);
  }

  const bool channels_last = Packed || jobs.channels_last;
  const unsigned image = strip / job.strips;
  const int first = (strip - image * job.strips) * job.strip_height, last = min(first + job.strip_height, to.height);
  if constexpr (IsBackward) {
    if (job.is_tiled) return gather_tile<T, Packed>(job, channels_last, image, block_in_strip, first, last);
  }

  const uint64_t item = uint64_t{block_in_strip} * kThreads + threadIdx.x;
  if (item >= static_cast<uint64_t>(job.items)) return;
  const auto [x, group] = place_of(item, channels_last, Column::groups(to.channels), to.width);
  const Column source(from, image, group), target = Column(to, image, group).moved(x);
  if (job.is_copy) return copy_rows(source.moved(x), target, first, last);
  if constexpr (IsBackward && Packed) {
    gather_rows(job, source, target, x, first, last);
  } else if constexpr (!IsBackward) {
    resize_rows(job, source, target, x, first, last);
  }
}

template <class T>
bool is_flat_and_aligned(const FeatureMap& map) {
  constexpr int kPack = 16 / sizeof(T);
  return map.column_stride == 1 && map.row_stride == map.width && map.channel_stride == map.pixels() &&
         is_aligned(map.data) && (map.image_stride | map.channels * map.pixels()) % kPack == 0;
}

// Tiles read the columns between them twice, so a tile is as wide as leaves a few groups side by side in memory.
template <class Real>
Tiling tiling_for(const Resize<Real>& x, int groups, bool channels_last) {
  constexpr int kMinGroups = 4;
  const double ratio = x.scale > 0 ? 1.0 / x.scale : x.outputs;  // joined columns to one of the part's
  const int wanted = std::min<double>(x.outputs, std::clamp<double>(4 * ratio, kThreads / kMinGroups, kThreads / 2));
  const int fitting = kThreads / std::max(wanted, kThreads / kWarpSize);
  Tiling tiling;
  tiling.groups = std::min(groups, channels_last ? fitting / 2 * 2 : fitting);  // two packs fill a sector
  tiling.group_tiles = ceil_div(groups, tiling.groups);
  tiling.columns = kThreads / tiling.groups;
  // Rounding moves each end of a tile's columns by less than two.
  const double width = x.outputs <= static_cast<int>(tiling.columns) ? x.inputs : (tiling.columns - 4) / ratio - 1;
  const int tiles = ceil_div(x.inputs, static_cast<int>(std::clamp<double>(width, 1, kThreads - 2)));
  tiling.width = ceil_div(x.inputs, tiles);
  return tiling;
}

template <class T, bool Packed, bool IsBackward>
Job<T> job_for(const Pair<T>& pair, bool channels_last, int multiprocessors) {
  const FeatureMap &source = IsBackward ? pair.joined : pair.part, &target = IsBackward ? pair.part : pair.joined;
  Job<T> job{.source = source, .target = target, .y = pair.y, .x = pair.x, .strips = 1, .is_copy = pair.is_copy()};
  job.is_flat = !Packed && job.is_copy && is_flat_and_aligned<T>(source) && is_flat_and_aligned<T>(target);
  if (job.is_flat) {
    job.blocks_per_strip = blocks_for(target.channels * target.pixels(), kThreads * kCopySteps * int{16 / sizeof(T)});
    return job;
  }
  const int groups = Column<T, Packed>::groups(target.channels);
  int tallest = job.is_copy ? kCopySteps : kMaxStrip;
  job.is_tiled =
      IsBackward && !job.is_copy && (!Packed || source.width > 2 * target.width || source.height > 2 * target.height);
  if (job.is_tiled) {
    job.tiling = tiling_for(pair.x, groups, channels_last);
    job.blocks_per_strip = blocks_for(int64_t{job.tiling.group_tiles} * ceil_div(target.width, job.tiling.width), 1);
    tallest = GatherShared<T, Packed>::kRows;
  } else {
    job.items = int64_t{target.width} * groups;
    job.blocks_per_strip = blocks_for(job.items, kThreads);
  }
  const int64_t threads = target.batch * target.height * job.blocks_per_strip * kThreads;
  job.strip_height = std::clamp<int64_t>(threads / (multiprocessors * kThreadsPerMultiprocessor), 1, tallest);
  job.strips = ceil_div(target.height, job.strip_height);
  job.strip_height = ceil_div(target.height, job.strips);
  return job;
}

template <class T, bool Packed, bool IsBackward>
void launch_parts(const std::vector<Pair<T>>& pairs, bool channels_last, Context& context) {
  for (size_t first = 0; first < pairs.size(); first += kMaxParts) {
    Jobs<T> jobs{.channels_last = channels_last};
    int64_t blocks = 0;
    size_t shared_bytes = 0;
    for (size_t i = first; i < std::min(first + kMaxParts, pairs.size()); ++i) {
      Job<T>& job = jobs.list[jobs.count++] =
          job_for<T, Packed, IsBackward>(pairs[i], channels_last, context.multiprocessors);
      job.first_block = blocks;
      if (job.is_tiled) shared_bytes = sizeof(GatherShared<T, Packed>);
      blocks += job.target.batch * job.strips * job.blocks_per_strip;
    }
    launch(context, strip_kernel<T, Packed, IsBackward>, blocks_for(blocks, 1), kThreads, shared_bytes, jobs);
  }
}

template <bool IsBackward>
void run_any(const Params& params, Context& context) {
  dispatch_floating(params.dtype, [&]<class T>(T) {
    std::vector<Pair<T>> pairs;
    for (const Part& part : params.parts) pairs.emplace_back(params, part);
    // Resizing blocks run longest, so they start first.
    std::stable_partition(pairs.begin(), pairs.end(), [](const Pair<T>& pair) { return !pair.is_copy(); });
    const bool packed =
        params.channels_last && std::ranges::all_of(pairs, [](const Pair<T>& pair) {
          return pair.part.template has_channel_packs<T>() && pair.joined.template has_channel_packs<T>();
        });
    (packed ? launch_parts<T, true, IsBackward> : launch_parts<T, false, IsBackward>)(pairs, params.channels_last,
                                                                                      context);
  });
}

}  // namespace

void run(const Forward& params, Context& context) { run_any<false>(params, context); }
void run(const Backward& params, Context& context) { run_any<true>(params, context); }

}  // namespace fastdet::upsample
