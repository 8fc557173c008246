// Pairwise overlaps of rotated boxes on the CPU. A task owns a tile of pairs, whose shapes stay in the L1 cache. Each
// row is compared with a vector of columns at a time. For polygons a row first tests upright bounds, and only the
// columns that pass are packed into vectors and clipped. Backward gives each lane one box, which adds up its pairs in
// order, whatever the number of threads.
#include "common/cpu.h"

#include <bit>

#include "box_iou_rotated/box_iou_rotated.h"
#include "common/rotated_vectors.h"

namespace fastdet::rotated {
namespace {

using simd::lanes;

constexpr int kTileRows = 128, kTileColumns = 512;
constexpr int64_t kPairsPerThread = 1 << 14, kAlignedVectorsPerThread = 256;

template <class T>
[[gnu::noinline]] RotatedBox<simd::Vec<T>> boxes_from(const void* boxes, int64_t first, int64_t count) {
  return gather_boxes<T>(boxes, count, [first](int64_t lane) { return first + lane; });
}

// One list's part in a tile.
template <class Overlap, int Capacity>
struct Span {
  using T = typename Overlap::T;

  const int size;
  typename Overlap::Shape shapes[Capacity / lanes<T>];

  Span(const Overlap& overlap, const void* boxes, int64_t first, int64_t left)
      : size(std::min<int64_t>(Capacity, left)) {
    for (int at = 0; at < size; at += lanes<T>) {
      shapes[at / lanes<T>] = shape_of(overlap, boxes_from<T>(boxes, first + at, size - at));
    }
  }

  FASTDET_INLINE auto broadcast(unsigned at) const { return in_every_lane(shapes[at / lanes<T>], at % lanes<T>); }
};

template <class Lanes, class Rows, class Columns, class T>
void fill_tile(const ProbIou<Lanes>& overlap, const Rows& rows, const Columns& columns, T* target, int64_t stride) {
  for (int row = 0; row < rows.size; ++row, target += stride) {
    const auto own = rows.broadcast(row);
    for (int at = 0; at < columns.size; at += lanes<T>) {
      simd::store(target + at, value_of(overlap, own, columns.shapes[at / lanes<T>]), columns.size - at);
    }
  }
}

template <class Lanes, class Rows, class Columns, class T>
void fill_tile(const Polygon<Lanes>& overlap, const Rows& rows, const Columns& columns, T* target, int64_t stride) {
  using V = simd::Vec<T>;
  const int vectors = ceil_div(columns.size, lanes<T>);
  Box<V> bounds[kTileColumns / lanes<T>], row_bounds{};
  for (int i = 0; i < vectors; ++i) bounds[i] = overlap.bounds(columns.shapes[i], 1);
  typename Polygon<Lanes>::Shape packed{};
  for (int row = 0; row < rows.size; ++row, target += stride) {
    const int lane = row % lanes<T>;
    if (lane == 0) row_bounds = overlap.bounds(rows.shapes[row / lanes<T>], 1);
    const T x1 = row_bounds.x1[lane], y1 = row_bounds.y1[lane], x2 = row_bounds.x2[lane], y2 = row_bounds.y2[lane];
    unsigned near[kTileColumns];
    int count = 0;
    for (int i = 0; i < vectors; ++i) {
      const Box<V>& other = bounds[i];
      const V gap = greater(greater(other.x1 - x2, x1 - other.x2), greater(other.y1 - y2, y1 - other.y2));
      for (uint32_t met = simd::bits(gap <= 0); met; met &= met - 1)
        near[count++] = i * lanes<T> + std::countr_zero(met);
    }
    while (count > 0 && near[count - 1] >= unsigned(columns.size)) --count;

    std::fill_n(target, columns.size, T{0});
    for (int first = 0; first < count; first += lanes<T>) {
      const int size = std::min(lanes<T>, count - first);
      for (int i = 0; i < size; ++i) {
        const auto& from = columns.shapes[near[first + i] / lanes<T>];
        const unsigned at = near[first + i] % lanes<T>;
        packed.x[i] = from.x[at], packed.y[i] = from.y[at], packed.a[i] = from.a[at], packed.b[i] = from.b[at];
        packed.cos[i] = from.cos[at], packed.sin[i] = from.sin[at];
      }
      const V values = value_of(overlap, rows.broadcast(row), packed);
      for (int i = 0; i < size; ++i) target[near[first + i]] = values[i];
    }
  }
}

template <class Overlap, class T = typename Overlap::T>
void forward(const Overlap& overlap, const Lists& lists, T* overlaps) {
  if (lists.is_aligned()) {
    return parallel_for(ceil_div(lists.batch, lanes<T>), kAlignedVectorsPerThread, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin * lanes<T>; at < end * lanes<T>; at += lanes<T>) {
        const auto shapes = [&](const void* all) {
          return shape_of(overlap, boxes_from<T>(all, at, lists.batch - at));
        };
        simd::store(overlaps + at, value_of(overlap, shapes(lists.boxes1), shapes(lists.boxes2)), lists.batch - at);
      }
    });
  }
  const int64_t down = ceil_div(lists.rows, kTileRows), across = ceil_div(lists.columns, kTileColumns);
  const int64_t pairs = std::min<int64_t>(lists.rows, kTileRows) * std::min<int64_t>(lists.columns, kTileColumns);
  parallel_for(lists.batch * down * across, kPairsPerThread / pairs, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t image = tile / across / down, top = tile / across % down * kTileRows;
      const int64_t left = tile % across * kTileColumns, first_row = image * lists.rows + top;
      const Span<Overlap, kTileRows> rows(overlap, lists.boxes1, first_row, lists.rows - top);
      const Span<Overlap, kTileColumns> columns(overlap, lists.boxes2, image * lists.columns + left,
                                                lists.columns - left);
      fill_tile(overlap, rows, columns, overlaps + first_row * lists.columns + left, lists.columns);
    }
  });
}

// The gradient of `count` boxes from `first` on, which are in one image unless the pairs are aligned.
template <class Overlap, class T = typename Overlap::T>
void backward_vector(const Overlap& overlap, const BackwardParams& params, const typename Overlap::Shape* others,
                     int64_t first, int count) {
  using V = simd::Vec<T>;
  const RotatedBox<V> boxes = boxes_from<T>(params.own, first, count);
  const auto own = shape_of(overlap, boxes);
  const int64_t image = first / params.own_count;
  const T* grads = static_cast<const T*>(params.grad) + image * params.own_count * params.other_count +
                   first % params.own_count * params.own_stride;
  RotatedBox<V> sum{};
  V used{};
  for (int64_t i = 0; i < params.other_count; ++i) {
    V grad{};
    for (int lane = 0; lane < count; ++lane) grad[lane] = grads[lane * params.own_stride + i * params.other_stride];
    const int64_t at = image * params.other_count + i;
    const auto other =
        params.is_aligned() ? others[first / lanes<T>] : in_every_lane(others[at / lanes<T>], at % lanes<T>);
    overlap.add_gradient(sum, own, other, grad);
    used += magnitude(grad);
  }
  sum = overlap.gradient(sum, boxes, used);
  for (int lane = 0; lane < count; ++lane) {
    static_cast<RotatedBox<T>*>(params.gradient)[first + lane] = {sum.x[lane], sum.y[lane], sum.width[lane],
                                                                  sum.height[lane], sum.angle[lane]};
  }
}

template <class Overlap, class T = typename Overlap::T>
void backward(const Overlap& overlap, const BackwardParams& params, Context& context) {
  const int64_t total = params.batch * params.other_count;
  auto* others = context.scratch<typename Overlap::Shape>(ceil_div(total, lanes<T>));
  parallel_for(ceil_div(total, lanes<T>), kAlignedVectorsPerThread, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      others[i] = shape_of(overlap, boxes_from<T>(params.others, i * lanes<T>, total - i * lanes<T>));
    }
  });
  const int64_t length = params.is_aligned() ? params.batch : params.own_count, vectors = ceil_div(length, lanes<T>);
  const int64_t grain = kPairsPerThread / lanes<T> / (params.other_count + 3);
  parallel_for(params.is_aligned() ? vectors : params.batch * vectors, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t at = i % vectors * lanes<T>;
      backward_vector(overlap, params, others, i / vectors * length + at, std::min<int64_t>(lanes<T>, length - at));
    }
  });
}

}  // namespace

void run(const ForwardParams& params, Context&) {
  dispatch<VectorLanes>(params.lists.settings, [&]<class Overlap>(const Overlap& overlap) {
    forward(overlap, params.lists, static_cast<typename Overlap::T*>(params.overlaps));
  });
}

void run(const BackwardParams& params, Context& context) {
  dispatch_probiou<VectorLanes>(params.settings, [&](const auto& overlap) { backward(overlap, params, context); });
}

}  // namespace fastdet::rotated
