// Pairwise overlaps on the GPU. A thread keeps one box in registers, and pairs it with many boxes of the other list,
// whose shapes are in shared memory. In forward, a block owns a tile of the result, and its stores are coalesced
// however short the rows are. IoU is bound by bandwidth, and the other kinds by arithmetic.
//
// Backward runs once for each list. A block owns a few of its boxes and a slice of the other list, and adds its
// threads' sums in a tree. If there are several slices (split-K), a second launch adds them. There are no atomics and
// the order of the sums is fixed, so the result repeats exactly on a given GPU.
#include "common/cuda.h"

#include <algorithm>
#include <bit>

#include "box_iou/box_iou.h"

namespace fastdet::box_iou {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxBand = 512;        // rows of a forward block
constexpr int kMaxIterations = 128;  // pairs of a forward thread
// Work is split until every SM has this many threads, which fit with 40 registers each.
// `pairwise-giou` takes 60,500 simulated cycles, and 61,900 with 1,280.
constexpr int kThreadsPerMultiprocessor = 1600;

template <Kind K, class T>
__device__ __forceinline__ Shape<T> shape_at(const void* boxes, int64_t i) {
  const Box<T> box = static_cast<const Box<T>*>(boxes)[i];
  return measured<K, T>(box, [](T y, T x) { return std::atan2(y, x); });
}

// A block writes a band of `height` rows in a strip of `width` columns, `rows_at_once` rows in each iteration.
struct Tiling {
  unsigned width, height, rows_at_once, threads, strips, bands;

  Tiling(const Lists& lists, const Context& context) : strips(blocks_for(lists.columns, kThreads)) {
    width = strips == 1 ? lists.columns : round_up(ceil_div(lists.columns, strips), kWarpSize);
    rows_at_once = std::min<int64_t>(kThreads / width, lists.rows);
    threads = round_up(width * rows_at_once, kWarpSize);
    const int64_t all_iterations = lists.batch * strips * ceil_div(lists.rows, rows_at_once);
    const int64_t wave = kThreadsPerMultiprocessor / threads * context.multiprocessors;
    const int64_t waves = ceil_div(all_iterations, wave * std::min<int>(kMaxIterations, kMaxBand / rows_at_once));
    height = rows_at_once * ceil_div(all_iterations, wave * waves);
    bands = blocks_for(lists.rows, height);
  }
};

template <Kind K, class T>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(Lists lists, Tiling tiling, T eps, T* __restrict__ overlaps) {
  auto& rows = shared_memory<Shape<T>[kMaxBand]>();
  const unsigned band = blockIdx.x / tiling.strips, image = band / tiling.bands;
  const int64_t top = int64_t{band - image * tiling.bands} * tiling.height, first = image * lists.rows + top;
  const unsigned height = min(lists.rows - top, int64_t{tiling.height});
  for (unsigned i = threadIdx.x; i < height; i += blockDim.x) rows[i] = shape_at<K, T>(lists.boxes1, first + i);

  const unsigned row = threadIdx.x / tiling.width;
  const int64_t column = int64_t{blockIdx.x - band * tiling.strips} * tiling.width + (threadIdx.x - row * tiling.width);
  const Shape<T> own = shape_at<K, T>(lists.boxes2, image * lists.columns + min(column, lists.columns - 1));
  __syncthreads();
  if (column >= lists.columns || row >= min(tiling.rows_at_once, height)) return;

  T* target = overlaps + (first + row) * lists.columns + column;
  const int64_t step = tiling.rows_at_once * lists.columns;
  const Shape<T>* source = rows + row;
#pragma unroll 4
  for (int iterations = ceil_div(height - row, tiling.rows_at_once); iterations > 0; --iterations) {
    const Shape<T> other = *source;
    *target = Overlap<K, T, T>(other, own, eps).value();
    source += tiling.rows_at_once, target += step;
  }
}

// The gradient of one list's boxes. The overlap is symmetric, so the same kernel serves either list.
// A block has `group` own boxes and one slice of the others, and each own box has kThreads / group threads.
struct Side {
  const void *own, *others;
  int64_t own_count, other_count, own_stride, other_stride;  // the strides are those of `grad`
  bool is_columns;
  int lane_bits;  // 2^lane_bits neighbouring threads read along one row of `grad`
  unsigned group, groups, slices;

  Side(const Lists& lists, bool is_columns, const Context& context)
      : own(is_columns ? lists.boxes2 : lists.boxes1),
        others(is_columns ? lists.boxes1 : lists.boxes2),
        own_count(is_columns ? lists.columns : lists.rows),
        other_count(is_columns ? lists.rows : lists.columns),
        own_stride(is_columns ? 1 : lists.columns),
        other_stride(is_columns ? lists.columns : 1),
        is_columns(is_columns) {
    // Eight floats fill a memory sector. More threads on a row would leave fewer rows to reuse the others' shapes.
    const unsigned lanes = std::bit_ceil<unsigned>(std::min<int64_t>(lists.columns, is_columns ? kWarpSize : 8));
    lane_bits = std::countr_zero(lanes);
    group = is_columns ? lanes : kThreads / lanes;
    groups = blocks_for(own_count, group);
    const int64_t wanted =
        ceil_div(kThreadsPerMultiprocessor / kThreads * context.multiprocessors, lists.batch * groups);
    slices = std::max<int64_t>(std::min(wanted, ceil_div(other_count, kThreads)), 1);
  }
};

template <class T>
union BackwardShared {
  Shape<T> others[kThreads];
  Box<T> sums[kThreads];
};

// Writes `[batch, own_count, slices]` sums.
template <Kind K, class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 4)  // left to itself, ptxas spills doubles on sm_61
    backward_kernel(Side side, T eps, const T* __restrict__ grads, Box<T>* __restrict__ sums) {
  auto& shared = shared_memory<BackwardShared<T>>();
  const unsigned image = blockIdx.x / side.groups, lane = threadIdx.x & ((1 << side.lane_bits) - 1),
                 line = threadIdx.x >> side.lane_bits;
  const unsigned own_index = side.is_columns ? lane : line, worker = side.is_columns ? line : lane,
                 workers = kThreads / side.group;
  const int64_t first = int64_t{blockIdx.x - image * side.groups} * side.group;
  const int64_t index = min(first + own_index, side.own_count - 1);  // a thread past the end repeats the last box
  const Shape<T> own = shape_at<K, T>(side.own, image * side.own_count + index);
  grads += image * side.own_count * side.other_count + index * side.own_stride;

  Box<T> sum = first_gradient(own.box);
  for (int64_t start = blockIdx.y * kThreads; start < side.other_count; start += side.slices * kThreads) {
    const int count = min(side.other_count - start, int64_t{kThreads});
    if (static_cast<int>(threadIdx.x) < count) {
      shared.others[threadIdx.x] = shape_at<K, T>(side.others, image * side.other_count + start + threadIdx.x);
    }
    __syncthreads();
    const T* source = grads + (start + worker) * side.other_stride;
    for (int i = worker; i < count; i += workers, source += workers * side.other_stride) {
      const Shape<T> other = shared.others[i];
      Overlap<K, T, T>(own, other, eps).add_gradient1(sum, *source);
    }
    __syncthreads();
  }

  shared.sums[worker * side.group + own_index] = sum;
  for (unsigned half = kThreads / 2; half >= side.group; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) add(shared.sums[threadIdx.x], shared.sums[threadIdx.x + half]);
  }
  if (threadIdx.x < side.group && first + threadIdx.x < side.own_count) {
    sums[(image * side.own_count + first + threadIdx.x) * side.slices + blockIdx.y] = shared.sums[threadIdx.x];
  }
}

// A warp adds up one box's slices.
template <class T>
__global__ void __launch_bounds__(kThreads)
    slices_kernel(const Box<T>* __restrict__ sums, int64_t boxes, unsigned slices, Box<T>* __restrict__ gradient) {
  const int64_t box = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarpSize;
  Box<T> sum{};
  for (unsigned i = threadIdx.x % kWarpSize; box < boxes && i < slices; i += kWarpSize)
    add(sum, Box<T>(sums[box * slices + i]));
  sum = {warp_sum(sum.x1), warp_sum(sum.y1), warp_sum(sum.x2), warp_sum(sum.y2)};
  if (box < boxes && threadIdx.x % kWarpSize == 0) gradient[box] = sum;
}

template <Kind K, class T>
void backward(const BackwardParams& params, bool is_columns, Box<T>* gradient, Context& context) {
  if (!gradient) return;
  const Lists& lists = params.lists;
  const Side side(lists, is_columns, context);
  const int64_t boxes = lists.batch * side.own_count;
  Box<T>* sums = side.slices == 1 ? gradient : context.scratch<Box<T>>(boxes * side.slices);
  launch(context, backward_kernel<K, T>, dim3(blocks_for(lists.batch * side.groups, 1), side.slices), kThreads,
         sizeof(BackwardShared<T>), side, static_cast<T>(lists.eps), static_cast<const T*>(params.grad), sums);
  if (side.slices == 1) return;
  launch(context, slices_kernel<T>, blocks_for(boxes, kThreads / kWarpSize), kThreads, 0, sums, boxes, side.slices,
         gradient);
}

}  // namespace

void run(const ForwardParams& params, Context& context) {
  const Lists& lists = params.lists;
  const Tiling tiling(lists, context);
  dispatch(lists, [&]<class T, Kind K>(T, overlap::KindTag<K>) {
    launch(context, forward_kernel<K, T>, blocks_for(lists.batch * tiling.bands * tiling.strips, 1), tiling.threads,
           tiling.height * sizeof(Shape<T>), lists, tiling, static_cast<T>(lists.eps),
           static_cast<T*>(params.overlaps));
  });
}

void run(const BackwardParams& params, Context& context) {
  dispatch(params.lists, [&]<class T, Kind K>(T, overlap::KindTag<K>) {
    backward<K>(params, false, static_cast<Box<T>*>(params.grad1), context);
    backward<K>(params, true, static_cast<Box<T>*>(params.grad2), context);
  });
}

}  // namespace fastdet::box_iou
