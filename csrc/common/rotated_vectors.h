// Rotated boxes in CPU vectors.
#pragma once

#include <algorithm>

#include "common/rotated_box.h"
#include "common/simd.h"

namespace fastdet::rotated {

template <class Number>
struct VectorLanes {
  using T = Number;
  using V = simd::Vec<T>;
  using Wide = typename simd::VectorOf<double, simd::lanes<T> * sizeof(double)>::type;

  static FASTDET_INLINE Wide widen(V value) { return __builtin_convertvector(value, Wide); }
  static FASTDET_INLINE V narrow(Wide value) { return __builtin_convertvector(value, V); }
  static FASTDET_INLINE V sqrt(V value) {
    T roots[simd::lanes<T>];
    simd::store(roots, value);
    for (T& root : roots) root = std::sqrt(root);
    return simd::load(roots);
  }
};

// Up to a vector of boxes, of which `row_of(lane)` gives the rows. Lanes past `count` repeat the last.
template <class T, class RowOf>
RotatedBox<simd::Vec<T>> gather_boxes(const void* boxes, int64_t count, const RowOf& row_of) {
  T columns[5][simd::lanes<T>];
  for (int lane = 0; lane < simd::lanes<T>; ++lane) {
    const T* box = static_cast<const T*>(boxes) + 5 * int64_t{row_of(std::min<int64_t>(lane, count - 1))};
    for (int i = 0; i < 5; ++i) columns[i][lane] = box[i];
  }
  using simd::load;
  return {load(columns[0]), load(columns[1]), load(columns[2]), load(columns[3]), load(columns[4])};
}

// The compiler's copies of an overlap's long formulas are most of these files' build time, so each has one.
template <class Overlap>
[[gnu::noinline]] typename Overlap::Shape shape_of(const Overlap& overlap, const RotatedBox<typename Overlap::V>& box) {
  return overlap.shape(box);
}

template <class Overlap, class Shape>
[[gnu::noinline]] typename Overlap::V value_of(const Overlap& overlap, const Shape& first, const Shape& second) {
  return overlap.value(first, second);
}

template <class V, class Angular>
FASTDET_INLINE Shape<V, Angular> in_every_lane(const Shape<V, Angular>& shapes, int lane) {
  return {shapes.x[lane] - V{}, shapes.y[lane] - V{},         shapes.a[lane] - V{},
          shapes.b[lane] - V{}, shapes.cos[lane] - Angular{}, shapes.sin[lane] - Angular{}};
}

}  // namespace fastdet::rotated
