// One launch each way, in which every part has its own range of blocks. A thread owns a few channels of one column of
// the map that is written, and walks down a strip of its rows. Resizing is separable, so the thread finds its weights
// across once, and resizes each row that it reads across once, for all the rows that use it.
// In a simulated GTX 1080, DRAM bounds channels-last and the NCHW forward, which issue in under a quarter of their
// slots. The NCHW backward waits for its loads, with 16 warps an SM.
#include <algorithm>

#include "upsample_concat/column_cuda.h"
#include "upsample_concat/upsample_concat.h"

namespace fastdet::upsample {
namespace {

constexpr int kThreads = 128;  // 256 is within 2%, simulated
constexpr int kMaxParts = 16;  // in one launch, whose arguments must fit 4 KB
constexpr int kCopySteps = 4;  // loads that a copying thread has in flight
constexpr int kHeldTaps = 4;   // output columns that read one input column, when the size doubles
// Simulated, upsample-forward-nchw takes 45k cycles with strips of up to 4 rows, 40k with 8 and 37k with 16.
constexpr int kMaxStrip = 16;
// Strips are cut shorter until there are so many threads. Simulated, upsample-backward takes 40k cycles, and 43k at
// 1024.
constexpr int kThreadsPerMultiprocessor = 512;

// A part's work in one image is `strips` rows of `items` threads, and a block takes neighbouring threads of one row.
template <class T>
struct Job {
  FeatureMap source, target;
  Resize<Math<T>> y, x;
  int64_t items;
  unsigned first_block, blocks_per_strip, strips;
  int strip_height;
  bool is_copy;
  bool is_flat;  // a copy of one aligned run for each image
};

template <class T>
struct Jobs {
  Job<T> list[kMaxParts];
  int count;
  bool channels_last;
};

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

// Backward. Each output row is summed across, and then added to the two input rows that it was made from. The order of
// the terms does not depend on the strips.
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
    add(upper, down.high > down.low ? 1 - down.fraction : 1, sums);
    add(lower, down.high > down.low ? down.fraction : 0, sums);
  }
  finish_rows_above(last);
}

// Neighbouring threads take neighbouring channels in channels-last, and otherwise neighbouring columns.
template <class T, bool Packed, bool IsBackward>
__global__ void __launch_bounds__(kThreads) strip_kernel(const Jobs<T> jobs) {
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

  const uint64_t item = uint64_t{block_in_strip} * kThreads + threadIdx.x;
  if (item >= static_cast<uint64_t>(job.items)) return;
  const bool channels_last = Packed || jobs.channels_last;
  const unsigned inner = channels_last ? Column::groups(to.channels) : to.width;
  const unsigned slow = item / inner, fast = static_cast<unsigned>(item) - slow * inner;
  const int x = channels_last ? slow : fast, group = channels_last ? fast : slow;
  const unsigned image = strip / job.strips;
  const int first = (strip - image * job.strips) * job.strip_height, last = min(first + job.strip_height, to.height);
  const Column source(from, image, group), target = Column(to, image, group).moved(x);
  if (job.is_copy) return copy_rows(source.moved(x), target, first, last);
  if constexpr (IsBackward) {
    gather_rows(job, source, target, x, first, last);
  } else {
    resize_rows(job, source, target, x, first, last);
  }
}

template <class T>
bool is_flat_and_aligned(const FeatureMap& map) {
  constexpr int kPack = 16 / sizeof(T);
  return map.column_stride == 1 && map.row_stride == map.width && map.channel_stride == map.pixels() &&
         is_aligned(map.data) && (map.image_stride | map.channels * map.pixels()) % kPack == 0;
}

template <class T, bool Packed, bool IsBackward>
Job<T> job_for(const Pair<T>& pair, int multiprocessors) {
  const FeatureMap &source = IsBackward ? pair.joined : pair.part, &target = IsBackward ? pair.part : pair.joined;
  Job<T> job{.source = source, .target = target, .y = pair.y, .x = pair.x, .strips = 1, .is_copy = pair.is_copy()};
  job.is_flat = !Packed && job.is_copy && is_flat_and_aligned<T>(source) && is_flat_and_aligned<T>(target);
  if (job.is_flat) {
    job.items = ceil_div(target.channels * target.pixels(), kCopySteps * int{16 / sizeof(T)});
  } else {
    job.items = int64_t{target.width} * Column<T, Packed>::groups(target.channels);
    const int64_t filling = target.batch * target.height * job.items / (multiprocessors * kThreadsPerMultiprocessor);
    job.strip_height = std::clamp<int64_t>(filling, 1, job.is_copy ? kCopySteps : kMaxStrip);
    job.strips = ceil_div(target.height, job.strip_height);
    job.strip_height = ceil_div(target.height, job.strips);
  }
  job.blocks_per_strip = blocks_for(job.items, kThreads);
  return job;
}

template <class T, bool Packed, bool IsBackward>
void launch_parts(const std::vector<Pair<T>>& pairs, bool channels_last, Context& context) {
  for (size_t first = 0; first < pairs.size(); first += kMaxParts) {
    Jobs<T> jobs{.channels_last = channels_last};
    int64_t blocks = 0;
    for (size_t i = first; i < std::min(first + kMaxParts, pairs.size()); ++i) {
      Job<T>& job = jobs.list[jobs.count++] = job_for<T, Packed, IsBackward>(pairs[i], context.multiprocessors);
      job.first_block = blocks;
      blocks += job.target.batch * job.strips * job.blocks_per_strip;
    }
    launch(context, strip_kernel<T, Packed, IsBackward>, blocks_for(blocks, 1), kThreads, 0, jobs);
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
