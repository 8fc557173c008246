// Between boxes in memory and CPU vectors of their coordinates.
#pragma once

#include <algorithm>

#include "common/box.h"
#include "common/simd.h"

namespace fastdet::simd {

// Riffles the four vectors as one deck. log2(lanes) rounds turn rows of boxes into coordinates, and two turn them back.
template <int Rounds, class T>
FASTDET_INLINE Box<Vec<T>> riffle(const Box<Vec<T>>& deck) {
  if constexpr (Rounds == 0) {
    return deck;
  } else {
    constexpr int kHalf = lanes<T> / 2;
    constexpr std::make_index_sequence<lanes<T>> kLanes;
    return riffle<Rounds - 1, T>({interleave<0>(deck.x1, deck.x2, kLanes), interleave<kHalf>(deck.x1, deck.x2, kLanes),
                                  interleave<0>(deck.y1, deck.y2, kLanes),
                                  interleave<kHalf>(deck.y1, deck.y2, kLanes)});
  }
}

// Up to a vector of boxes. Those past `count` read as zero, and are not written.
template <class T>
FASTDET_INLINE Box<Vec<T>> load_boxes(const T* source, int64_t count) {
  const auto part = [&](int i) {
    const int64_t skipped = std::min<int64_t>(i * lanes<T>, 4 * count);
    return load(source + skipped, 4 * count - skipped);
  };
  return riffle<__builtin_ctz(lanes<T>), T>({part(0), part(1), part(2), part(3)});
}

template <class T>
FASTDET_INLINE void store_boxes(T* target, const Box<Vec<T>>& boxes, int64_t count) {
  const Box<Vec<T>> rows = riffle<2, T>(boxes);
  const auto part = [&](int i, Vec<T> values) {
    const int64_t skipped = std::min<int64_t>(i * lanes<T>, 4 * count);
    store(target + skipped, values, 4 * count - skipped);
  };
  part(0, rows.x1), part(1, rows.y1), part(2, rows.x2), part(3, rows.y2);
}

}  // namespace fastdet::simd
