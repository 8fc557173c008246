// Between boxes in memory and CPU vectors of their coordinates.
#pragma once

#include <algorithm>

#include "common/box.h"
#include "common/simd.h"

namespace fastdet::simd {

// A perfect shuffle of the four vectors, taken as one array. log2(lanes) rounds turn rows of boxes into coordinates,
// and two turn them back.
template <int Rounds, class T>
FASTDET_INLINE Box<Vec<T>> perfect_shuffle(const Box<Vec<T>>& vectors) {
  if constexpr (Rounds == 0) {
    return vectors;
  } else {
    constexpr int kHalf = lanes<T> / 2;
    constexpr std::make_index_sequence<lanes<T>> kLanes;
    return perfect_shuffle<Rounds - 1, T>(
        {interleave<0>(vectors.x1, vectors.x2, kLanes), interleave<kHalf>(vectors.x1, vectors.x2, kLanes),
         interleave<0>(vectors.y1, vectors.y2, kLanes), interleave<kHalf>(vectors.y1, vectors.y2, kLanes)});
  }
}

// Up to a vector of boxes. Those past `count` read as zero, and are not written.
template <class T>
FASTDET_INLINE Box<Vec<T>> load_boxes(const T* source, int64_t count) {
  const auto part = [&](int i) {
    const int64_t skipped = std::min<int64_t>(i * lanes<T>, 4 * count);
    return load(source + skipped, 4 * count - skipped);
  };
  return perfect_shuffle<__builtin_ctz(lanes<T>), T>({part(0), part(1), part(2), part(3)});
}

template <class T>
FASTDET_INLINE void store_boxes(T* target, const Box<Vec<T>>& boxes, int64_t count) {
  const Box<Vec<T>> rows = perfect_shuffle<2, T>(boxes);
  const auto part = [&](int i, Vec<T> values) {
    const int64_t skipped = std::min<int64_t>(i * lanes<T>, 4 * count);
    store(target + skipped, values, 4 * count - skipped);
  };
  part(0, rows.x1), part(1, rows.y1), part(2, rows.x2), part(3, rows.y2);
}

}  // namespace fastdet::simd
