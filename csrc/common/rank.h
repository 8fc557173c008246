// A score and an index packed into one integer, so that "score descending, then index ascending" is a plain `>`.
// Ranks are unique. Whatever order threads collect them in, selecting or sorting them gives one result.
#pragma once

#include <cstring>

#include "common/scalar.h"

namespace fastdet {

// The unsigned integer as wide as a float or double, of the type that CUDA's atomics take.
template <class S>
using Bits = std::conditional_t<sizeof(S) == 4, unsigned, unsigned long long>;

// The score's bits above 32 inverted bits of index. 0 is no rank, and is below every other.
template <class S>
using Rank = std::conditional_t<sizeof(S) == 4, unsigned long long, unsigned __int128>;

template <class R>
inline constexpr int kRankBits = sizeof(R) == 8 ? 64 : 96;

template <class To, class From>
FASTDET_HOST_DEVICE To reinterpret(From value) {
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

// Never 0. It orders as the scores do, with -0 equal to 0 and NaN above everything.
template <class S>
FASTDET_HOST_DEVICE Bits<S> ordered_bits(S score) {
  constexpr int kSign = 8 * sizeof(S) - 1;
  const auto bits = reinterpret<Bits<S>>(score + S{0});
  return (bits ^ (-(bits >> kSign) | Bits<S>{1} << kSign)) | -Bits<S>{score != score};
}

template <class S>
FASTDET_HOST_DEVICE Rank<S> pack_rank(Bits<S> score_bits, unsigned index) {
  return Rank<S>{score_bits} << 32 | ~index;
}

template <class S>
FASTDET_HOST_DEVICE Rank<S> make_rank(S score, unsigned index) {
  return pack_rank<S>(ordered_bits(score), index);
}

template <class R>
FASTDET_HOST_DEVICE unsigned index_of(R rank) {
  return ~static_cast<unsigned>(rank);
}

template <class S>
FASTDET_HOST_DEVICE Bits<S> score_bits_of(Rank<S> rank) {
  return static_cast<Bits<S>>(rank >> 32);
}

template <class S>
FASTDET_HOST_DEVICE S score_of(Rank<S> rank) {
  constexpr int kSign = 8 * sizeof(S) - 1;
  const Bits<S> bits = score_bits_of<S>(rank);
  return reinterpret<S>(bits ^ (-(~bits >> kSign) | Bits<S>{1} << kSign));
}

}  // namespace fastdet
