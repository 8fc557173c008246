// Pairwise overlaps on the CPU. A task owns a tile of pairs, whose shapes stay in the L1 cache. Each row is compared
// with a vector of columns at a time. Backward adds up a tile's gradients both ways in one pass, and then the tiles'
// sums in order, whatever the number of threads.
#include "common/cpu.h"

#include "box_iou/box_iou.h"
#include "common/box_vectors.h"
#include "common/simd_math.h"

namespace fastdet::box_iou {
namespace {

using simd::lanes, simd::Vec;

constexpr int kTileRows = 128, kTileColumns = 512;
constexpr int64_t kPairsPerThread = 1 << 16;

// One list's part in a tile.
template <Kind K, class T, int Capacity>
struct Span {
  const int64_t first;
  const int size;
  Shape<Vec<T>> shapes[Capacity / lanes<T>];

  Span(const void* boxes, int64_t image, int64_t count, int64_t tile)
      : first(tile * Capacity), size(std::min<int64_t>(Capacity, count - first)) {
    const T* source = static_cast<const T*>(boxes) + 4 * (image * count + first);
    for (int at = 0; at < size; at += lanes<T>) {
      shapes[at / lanes<T>] = measured<K, T>(simd::load_boxes(source + 4 * at, size - at),
                                             [](Vec<T> y, Vec<T> x) { return simd::atan2(y, x); });
    }
  }

  FASTDET_INLINE Shape<Vec<T>> in_every_lane(unsigned at) const {
    const auto& [box, area, x, y, aspect] = shapes[at / lanes<T>];
    const auto pick = [&](const Vec<T>& values) { return simd::broadcast<T>(values[at % lanes<T>]); };
    return {{pick(box.x1), pick(box.y1), pick(box.x2), pick(box.y2)}, pick(area), pick(x), pick(y), pick(aspect)};
  }
};

template <Kind K, class T>
struct Tile {
  int64_t image;
  Span<K, T, kTileRows> rows;
  Span<K, T, kTileColumns> columns;

  // Of the row's first pair, among all pairs.
  int64_t offset(const Lists& lists, int row) const {
    return (image * lists.rows + rows.first + row) * lists.columns + columns.first;
  }
};

template <Kind K, class T, class Body>
void for_each_tile(const Lists& lists, const Body& body) {
  const int64_t down = ceil_div(lists.rows, kTileRows), across = ceil_div(lists.columns, kTileColumns);
  const int64_t pairs =
      std::clamp<int64_t>(lists.rows, 1, kTileRows) * std::clamp<int64_t>(lists.columns, 1, kTileColumns);
  parallel_for(lists.batch * down * across, kPairsPerThread / pairs,
               [&](int64_t begin, int64_t end) __attribute__((flatten)) {
                 for (int64_t tile = begin; tile < end; ++tile) {
                   const int64_t image = tile / across / down;
                   body(Tile<K, T>{image,
                                   {lists.boxes1, image, lists.rows, tile / across % down},
                                   {lists.boxes2, image, lists.columns, tile % across}});
                 }
               });
}

template <Kind K, class T>
void forward(const ForwardParams& params) {
  const Lists& lists = params.lists;
  for_each_tile<K, T>(lists, [&](const Tile<K, T>& tile) {
    const int width = tile.columns.size;
    const T eps = lists.eps;
    for (int row = 0; row < tile.rows.size; ++row) {
      const Shape<Vec<T>> shape = tile.rows.in_every_lane(row);
      T* overlaps = static_cast<T*>(params.overlaps) + tile.offset(lists, row);
      // Where the tile's rows follow one another in memory, a last vector may run on into those still to be written.
      const int capacity = width == lists.columns ? (tile.rows.size - row) * width : width;
      for (int at = 0; at < width; at += lanes<T>) {
        simd::store(overlaps + at, Overlap<K, T, Vec<T>>(shape, tile.columns.shapes[at / lanes<T>], eps).value(),
                    capacity - at);
      }
    }
  });
}

// One list's gradient: a sum for each box from each tile that the box is in.
template <class T>
class Sums {
 public:
  Sums(Context& context, void* gradient, int64_t boxes, int64_t tiles)
      : gradient_(static_cast<Box<T>*>(gradient)),
        boxes_(gradient ? boxes : 0),
        tiles_(tiles),
        parts_(context.scratch<Box<T>>(boxes_ * tiles)) {}

  Box<T>* at(int64_t tile, int64_t box) const { return parts_ + tile * boxes_ + box; }

  void finish(const void* boxes) const {
    parallel_for(boxes_, kPairsPerThread / (tiles_ + 1), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) gradient_[i] = first_gradient(static_cast<const Box<T>*>(boxes)[i]);
      for (int64_t tile = 0; tile < tiles_; ++tile) {
        for (int64_t i = begin; i < end; ++i) add(gradient_[i], *at(tile, i));
      }
    });
  }

 private:
  Box<T>* gradient_;
  int64_t boxes_, tiles_;
  Box<T>* parts_;
};

template <Kind K, class T>
void backward(const BackwardParams& params, Context& context) {
  const Lists& lists = params.lists;
  const Sums<T> sums1(context, params.grad1, lists.batch * lists.rows, ceil_div(lists.columns, kTileColumns));
  const Sums<T> sums2(context, params.grad2, lists.batch * lists.columns, ceil_div(lists.rows, kTileRows));
  for_each_tile<K, T>(lists, [&](const Tile<K, T>& tile) {
    const auto& [image, rows, columns] = tile;
    Box<Vec<T>> by_column[kTileColumns / lanes<T>];
    std::fill_n(by_column, ceil_div(columns.size, lanes<T>), Box<Vec<T>>{});
    for (int row = 0; row < rows.size; ++row) {
      const Shape<Vec<T>> shape = rows.in_every_lane(row);
      const T* grads = static_cast<const T*>(params.grad) + tile.offset(lists, row);
      Box<Vec<T>> by_row{};
      for (int at = 0; at < columns.size; at += lanes<T>) {
        const Overlap<K, T, Vec<T>> pair(shape, columns.shapes[at / lanes<T>], lists.eps);
        const Vec<T> grad = simd::load(grads + at, columns.size - at);
        if (params.grad1) pair.add_gradient1(by_row, grad);
        if (params.grad2) pair.add_gradient2(by_column[at / lanes<T>], grad);
      }
      if (!params.grad1) continue;
      *sums1.at(columns.first / kTileColumns, image * lists.rows + rows.first + row) = {
          simd::sum(by_row.x1), simd::sum(by_row.y1), simd::sum(by_row.x2), simd::sum(by_row.y2)};
    }
    for (int at = 0; params.grad2 && at < columns.size; at += lanes<T>) {
      Box<T>* target = sums2.at(rows.first / kTileRows, image * lists.columns + columns.first + at);
      simd::store_boxes(&target->x1, by_column[at / lanes<T>], columns.size - at);
    }
  });
  sums1.finish(lists.boxes1);
  sums2.finish(lists.boxes2);
}

}  // namespace

void run(const ForwardParams& params, Context&) {
  dispatch(params.lists, [&]<class T, Kind K>(T, overlap::KindTag<K>) { forward<K, T>(params); });
}

void run(const BackwardParams& params, Context& context) {
  dispatch(params.lists, [&]<class T, Kind K>(T, overlap::KindTag<K>) { backward<K, T>(params, context); });
}

}  // namespace fastdet::box_iou
