// The inner loops of the CPU ops that resample feature maps.
#pragma once

#include <algorithm>
#include <span>

#include "common/feature_map.h"
#include "common/simd.h"

namespace fastdet {

template <class Real>
using Taps = std::span<const Tap<Real>>;

// The pixels at `rows` × `columns` of a map. Each has the product of its two taps' weights.
template <class Real>
struct Footprint {
  Taps<Real> rows;
  int64_t row_stride;
  Taps<Real> columns;
  int64_t column_stride;
  int first_row = 0;  // the row at offset 0

  // Calls `visit(offset, weight)`, with the weight in every lane.
  template <class Visit>
  FASTDET_INLINE void for_each(const Visit& visit) const {
    for (const Tap<Real>& row : rows) {
      const int64_t row_offset = (row.pixel - first_row) * row_stride;
      const simd::Vec<Real> row_weight = simd::broadcast(row.weight);
      for (const Tap<Real>& column : columns) {
        visit(row_offset + column.pixel * column_stride, row_weight * simd::broadcast(column.weight));
      }
    }
  }
};

namespace detail {

template <int Vectors, class From, class To>
FASTDET_INLINE void sum_vectors(const From* source, const Footprint<Math<From>>& footprint, To* target) {
  constexpr int kLanes = simd::lanes<From>;
  simd::Vec<From> sums[Vectors] = {};
  footprint.for_each([&](int64_t offset, simd::Vec<From> weight) {
#pragma GCC unroll 8
    for (int i = 0; i < Vectors; ++i) sums[i] = simd::fma(weight, simd::load(source + offset + i * kLanes), sums[i]);
  });
#pragma GCC unroll 8
  for (int i = 0; i < Vectors; ++i) simd::store(target + i * kLanes, sums[i]);
}

template <int Values, class From, class To>
FASTDET_INLINE void sum_values(const From* source, int64_t stride, const Footprint<Math<From>>& footprint, To* target) {
  simd::Vec<From> sums[Values] = {};
  footprint.for_each([&](int64_t offset, simd::Vec<From> weight) {
#pragma GCC unroll 4
    for (int i = 0; i < Values; ++i) sums[i] = simd::fma(weight, simd::broadcast(source[offset + i * stride]), sums[i]);
  });
#pragma GCC unroll 4
  for (int i = 0; i < Values; ++i) target[i] = static_cast<To>(sums[i][0]);
}

}  // namespace detail

// target[i] is the weighted sum of `footprint` around source[i × stride]. Every path rounds alike.
template <class From, class To>
FASTDET_INLINE void weighted_sum(const From* source, int64_t stride, const Footprint<Math<From>>& footprint, To* target,
                                 int count) {
  constexpr int kLanes = simd::lanes<From>;
  int i = 0;
  if (stride != 1 || count < kLanes) {
    for (; i + 4 <= count; i += 4) detail::sum_values<4>(source + i * stride, stride, footprint, target + i);
    for (; i < count; ++i) detail::sum_values<1>(source + i * stride, stride, footprint, target + i);
    return;
  }
  for (; i + 8 * kLanes <= count; i += 8 * kLanes) detail::sum_vectors<8>(source + i, footprint, target + i);
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) detail::sum_vectors<4>(source + i, footprint, target + i);
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) detail::sum_vectors<2>(source + i, footprint, target + i);
  for (; i < count; i += kLanes) {
    const int first = std::min(i, count - kLanes);  // the last vector overlaps the one before
    detail::sum_vectors<1>(source + first, footprint, target + first);
  }
}

// target[i] = source[i × stride]
template <class From, class To>
FASTDET_INLINE void copy_values(const From* source, int64_t stride, To* target, int64_t count) {
  constexpr int kLanes = simd::lanes<From>;
  int64_t i = 0;
  if (stride == 1) {
    for (; i + kLanes <= count; i += kLanes) simd::store(target + i, simd::load(source + i));
  }
  for (; i < count; ++i) target[i] = static_cast<To>(source[i * stride]);
}

// target[j × target_stride + i] = source[i × row_stride + j × column_stride]
template <class From, class To>
void copy_transposed(const From* source, int64_t row_stride, int64_t column_stride, int64_t rows, int64_t columns,
                     To* target, int64_t target_stride) {
  constexpr int kLanes = simd::lanes<From>;
  if (column_stride != 1 || rows < kLanes || columns < kLanes) {
    for (int64_t j = 0; j < columns; ++j) {
      copy_values(source + j * column_stride, row_stride, target + j * target_stride, rows);
    }
    return;
  }
  // The last square in each direction overlaps the one before.
  for (int64_t next_row = 0; next_row < rows; next_row += kLanes) {
    for (int64_t next_column = 0; next_column < columns; next_column += kLanes) {
      const int64_t i = std::min(next_row, rows - kLanes), j = std::min(next_column, columns - kLanes);
      simd::Vec<From> square[kLanes];
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; ++k) square[k] = simd::load(source + (i + k) * row_stride + j);
      simd::transpose(square);
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; ++k) simd::store(target + (j + k) * target_stride + i, square[k]);
    }
  }
}

}  // namespace fastdet
