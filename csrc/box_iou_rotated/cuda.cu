// Pairwise overlaps of rotated boxes on the GPU. A first launch computes each box's shape and upright bounds. In the
// second, a thread owns one column of a band of rows, so that stores are coalesced. For polygons it writes zeros, and
// queues the pairs whose bounds intersect for its block to clip. That is bound by bandwidth where few boxes intersect.
// ProbIoU needs the full formula for every pair, and is bound by arithmetic. Aligned pairs take a thread each, in one
// launch.
//
// A pair's value does not depend on which thread computes it. In backward, a warp owns one box and adds up its pairs in
// a fixed order. So both directions are deterministic.
#include "common/rotated_cuda.h"

#include "box_iou_rotated/box_iou_rotated.h"
#include "nms/overlap_filter.h"

namespace fastdet::rotated {
namespace {

// The rows in a band. Short bands are used when tall ones would give fewer blocks than the GPU has SMs.
constexpr int kTallBand = kWarpSize, kShortBand = 8;

__device__ __forceinline__ int64_t thread_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// The shapes and upright bounds of the first list's boxes, followed by the second list's. The bounds are read
// `kShortBand` at a time, so they end with that many spare entries.
template <class Overlap>
struct Prepared {
  typename Overlap::Shape* shapes;
  Box<float>* bounds;  // for polygons only
};

template <class Overlap>
__global__ void __launch_bounds__(kThreads) prepare_kernel(Overlap overlap, const void* first, int64_t first_count,
                                                           const void* second, int64_t count, Prepared<Overlap> out) {
  const int64_t i = thread_index(), row = min(i, count - 1);
  if (i >= count + kShortBand) return;
  const bool is_first = row < first_count;
  const auto shape =
      overlap.shape(box_at<typename Overlap::T>(is_first ? first : second, is_first ? row : row - first_count));
  if (i < count) out.shapes[i] = shape;
  if constexpr (Overlap::kKind == Kind::kPolygon) out.bounds[i] = in_fp32(overlap.bounds(shape, 1));
}

template <class Overlap>
Prepared<Overlap> prepare(const Overlap& overlap, const void* first, int64_t first_count, const void* second,
                          int64_t second_count, Context& context) {
  const int64_t count = first_count + second_count;
  const Prepared<Overlap> out{
      context.scratch<typename Overlap::Shape>(count),
      Overlap::kKind == Kind::kPolygon ? context.scratch<Box<float>>(count + kShortBand) : nullptr};
  if (count == 0) return out;
  launch(context, prepare_kernel<Overlap>, blocks_for(count + kShortBand, kThreads), kThreads, 0, overlap, first,
         first_count, second, count, out);
  return out;
}

// A thread's pairs: where its first row and its column are among the shapes, and its first pair among the overlaps.
struct Pairs {
  int64_t row, column, target;
};

struct PolygonShared {
  Pairs of_thread[kThreads];
  PairQueue queue;
};

template <class Overlap, class T>
__global__ void __launch_bounds__(kThreads, 1)
    pairwise_kernel(Overlap overlap, Lists lists, int band_height, int64_t bands, Prepared<Overlap> boxes,
                    T* __restrict__ overlaps) {
  using Shape = typename Overlap::Shape;
  const int64_t band = thread_index() / lists.columns, image = band / bands;
  const int64_t column = thread_index() - band * lists.columns, top = (band - image * bands) * band_height;
  const int height = image < lists.batch ? min(lists.rows - top, int64_t{band_height}) : 0;
  const int64_t row = image * lists.rows + top;
  const Pairs own{row, lists.batch * lists.rows + image * lists.columns + column, row * lists.columns + column};
  T* target = overlaps + own.target;
  if constexpr (Overlap::kKind == Kind::kProbIou) {
    if (height == 0) return;
    const Shape second = boxes.shapes[own.column];
#pragma unroll 1
    for (int i = 0; i < height; ++i, target += lists.columns)
      *target = overlap.value(Shape(boxes.shapes[row + i]), second);
  } else {
    auto& shared = shared_memory<PolygonShared>();
    shared.of_thread[threadIdx.x] = own;
    unsigned near = 0;
    if (height > 0) {
      const Box<float> bounds = boxes.bounds[own.column];
#pragma unroll 1
      for (int i = 0; i < height; i += kShortBand)
        near |= suppression::intersection_mask<kShortBand>(bounds, boxes.bounds + row + i) << i;
    }
    for (int i = 0; i < height; ++i, target += lists.columns) *target = 0;
    for_each_pair(near & lowest_bits(height), shared.queue, [&](int thread, int i) {
      const Pairs pairs = shared.of_thread[thread];
      overlaps[pairs.target + i * lists.columns] =
          overlap.value(Shape(boxes.shapes[pairs.row + i]), Shape(boxes.shapes[pairs.column]));
    });
  }
}

template <class Overlap, class T>
__global__ void __launch_bounds__(kThreads, 1) aligned_kernel(Overlap overlap, Lists lists, T* __restrict__ overlaps) {
  const int64_t i = thread_index();
  if (i >= lists.batch) return;
  overlaps[i] = overlap.value(overlap.shape(box_at<T>(lists.boxes1, i)), overlap.shape(box_at<T>(lists.boxes2, i)));
}

// With no `others`, a box has at most one pair, and one thread.
template <class Overlap, class T = typename Overlap::T>
__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(Overlap overlap, BackwardParams params, const typename Overlap::Shape* __restrict__ others) {
  const int lanes = others ? kWarpSize : 1, lane = threadIdx.x % lanes;
  const int64_t index = others ? thread_index() / kWarpSize : thread_index(), image = index / params.own_count;
  if (image >= params.batch) return;
  const RotatedBox<T> box = box_at<T>(params.own, index);
  const auto own = overlap.shape(box);
  const T* grads = static_cast<const T*>(params.grad) + image * params.own_count * params.other_count +
                   (index - image * params.own_count) * params.own_stride;
  RotatedBox<T> sum{};
  T used = 0;
#pragma unroll 1
  for (int64_t i = lane; i < params.other_count; i += lanes) {
    const int64_t at = image * params.other_count + i;
    const T grad = grads[i * params.other_stride];
    overlap.add_gradient(sum, own, others ? others[at] : overlap.shape(box_at<T>(params.others, at)), grad);
    used += magnitude(grad);
  }
  if (others) {
    sum = {warp_sum(sum.x), warp_sum(sum.y), warp_sum(sum.width), warp_sum(sum.height), warp_sum(sum.angle)};
    used = warp_sum(used);
  }
  if (lane == 0) static_cast<RotatedBox<T>*>(params.gradient)[index] = overlap.gradient(sum, box, used);
}

}  // namespace

void run(const ForwardParams& params, Context& context) {
  const Lists& lists = params.lists;
  dispatch<OneLane>(lists.settings, [&]<class Overlap>(const Overlap& overlap) {
    using T = typename Overlap::T;
    T* overlaps = static_cast<T*>(params.overlaps);
    if (lists.is_aligned()) {
      return launch(context, aligned_kernel<Overlap, T>, blocks_for(lists.batch, kThreads), kThreads, 0, overlap, lists,
                    overlaps);
    }
    const Prepared<Overlap> boxes =
        prepare(overlap, lists.boxes1, lists.batch * lists.rows, lists.boxes2, lists.batch * lists.columns, context);
    const auto blocks = [&](int height) {
      return blocks_for(lists.batch * ceil_div(lists.rows, height) * lists.columns, kThreads);
    };
    const int height = blocks(kTallBand) < unsigned(context.multiprocessors) ? kShortBand : kTallBand;
    launch(context, pairwise_kernel<Overlap, T>, blocks(height), kThreads,
           Overlap::kKind == Kind::kPolygon ? sizeof(PolygonShared) : 0, overlap, lists, height,
           ceil_div(lists.rows, height), boxes, overlaps);
  });
}

void run(const BackwardParams& params, Context& context) {
  dispatch_probiou<OneLane>(params.settings, [&]<class Overlap>(const Overlap& overlap) {
    const bool by_warps = params.other_count > 1;
    const auto* others =
        by_warps ? prepare(overlap, params.others, params.batch * params.other_count, nullptr, 0, context).shapes
                 : nullptr;
    launch(context, backward_kernel<Overlap>,
           blocks_for(params.batch * params.own_count, by_warps ? kThreads / kWarpSize : kThreads), kThreads, 0,
           overlap, params, others);
  });
}

}  // namespace fastdet::rotated
