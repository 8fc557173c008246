// Vectors as wide as the instruction set that this file is being compiled for. They are the compiler's own vector
// types, so arithmetic, comparisons, `mask ? a : b` and `v[i]` work as written.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include <cstring>
#include <utility>

#include "common/scalar.h"

#define FASTDET_INLINE inline __attribute__((always_inline))

namespace fastdet::simd {

inline constexpr int kBytes = FASTDET_VECTOR_BYTES;
inline constexpr int kRegisters = kBytes == 64 ? 32 : 16;

template <class T, int Bytes = kBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
  typedef T unaligned __attribute__((vector_size(Bytes), aligned(1), may_alias));
};

// What a stored T is in a register: half-precision values widen to float.
template <class T>
using Lane = std::conditional_t<std::is_arithmetic_v<T>, T, float>;

template <class T>
using Vec = typename VectorOf<Lane<T>>::type;

template <class T>
inline constexpr int lanes = kBytes / sizeof(Lane<T>);

template <class T>
FASTDET_INLINE Vec<T> broadcast(T value) {
  return static_cast<Lane<T>>(value) - Vec<T>{};
}

// 0, 1, 2, ...
template <class T>
FASTDET_INLINE Vec<T> iota() {
  Vec<T> result{};
  for (int i = 0; i < lanes<T>; ++i) result[i] = i;
  return result;
}

// a × b + c, fused where the hardware can. The compiler fuses nothing by itself, so that IoU rounds alike everywhere.
template <class V>
FASTDET_INLINE V fma(V a, V b, V c) {
  [[maybe_unused]] constexpr bool kFloat = std::is_same_v<V, Vec<float>>, kDouble = std::is_same_v<V, Vec<double>>;
#if defined(__AVX512F__)
  if constexpr (kFloat) return _mm512_fmadd_ps(a, b, c);
  if constexpr (kDouble) return _mm512_fmadd_pd(a, b, c);
#elif defined(__FMA__)
  if constexpr (kFloat) return _mm256_fmadd_ps(a, b, c);
  if constexpr (kDouble) return _mm256_fmadd_pd(a, b, c);
#endif
  return a * b + c;
}

// Bit i is set where lane i of a comparison's result is true.
template <class Mask>
FASTDET_INLINE uint32_t bits(Mask mask) {
  constexpr int kWidth = sizeof(mask[0]);
#if defined(__AVX512F__)
  if constexpr (kWidth == 4) return _mm512_movepi32_mask((__m512i)mask);
  if constexpr (kWidth == 8) return _mm512_movepi64_mask((__m512i)mask);
#elif defined(__AVX2__)
  if constexpr (kWidth == 4) return _mm256_movemask_ps((__m256)mask);
  if constexpr (kWidth == 8) return _mm256_movemask_pd((__m256d)mask);
#endif
  uint32_t result = 0;
  for (int i = 0; i < kBytes / kWidth; ++i) result |= uint32_t{mask[i] != 0} << i;
  return result;
}

template <class V>
FASTDET_INLINE auto sum(V vector) {
  auto total = vector[0];
  for (size_t i = 1; i < sizeof(V) / sizeof(total); ++i) total += vector[i];
  return total;
}

// Loads and stores need no alignment, and convert between half precision and float.
template <class T>
FASTDET_INLINE Vec<T> load(const T* source) {
  return *reinterpret_cast<const typename VectorOf<T>::unaligned*>(source);
}

template <class T>
FASTDET_INLINE void store(T* target, Vec<T> vector) {
  *reinterpret_cast<typename VectorOf<T>::unaligned*>(target) = vector;
}

using Halves = VectorOf<uint16_t, kBytes / 2>;

FASTDET_INLINE Vec<float> load(const BFloat16* source) {
  const Halves::type halves = *reinterpret_cast<const Halves::unaligned*>(source);
  return (Vec<float>)(__builtin_convertvector(halves, Vec<uint32_t>) << 16);
}

FASTDET_INLINE void store(BFloat16* target, Vec<float> vector) {
  const auto word = (Vec<uint32_t>)vector;
  const Vec<uint32_t> nearest_even = (word + 0x7fff + ((word >> 16) & 1)) >> 16;
  const Vec<uint32_t> rounded = vector == vector ? nearest_even : broadcast(uint32_t{0x7fc0});
  *reinterpret_cast<Halves::unaligned*>(target) = __builtin_convertvector(rounded, Halves::type);
}

FASTDET_INLINE Vec<float> load(const Half* source) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(source)));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(source)));
#else
  Vec<float> vector{};
  for (int i = 0; i < lanes<float>; ++i) vector[i] = source[i];
  return vector;
#endif
}

FASTDET_INLINE void store(Half* target, Vec<float> vector) {
#if defined(__AVX512F__)
  _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(target), _mm512_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__)
  _mm_storeu_si128(reinterpret_cast<__m128i_u*>(target), _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
#else
  for (int i = 0; i < lanes<float>; ++i) target[i] = Half(vector[i]);
#endif
}

// The first `count` lanes only, for the end of a row. The other lanes load as zero.
template <class T>
FASTDET_INLINE Vec<T> load(const T* source, int64_t count) {
  if (__builtin_expect(count >= lanes<T>, true)) return load(source);
  T padded[lanes<T>] = {};
  if (count > 0) std::memcpy(padded, source, count * sizeof(T));
  return load(padded);
}

template <class T>
FASTDET_INLINE void store(T* target, Vec<T> vector, int64_t count) {
  if (__builtin_expect(count >= lanes<T>, true)) return store(target, vector);
  T padded[lanes<T>];
  store(padded, vector);
  if (count > 0) std::memcpy(target, padded, count * sizeof(T));
}

// a[First], b[First], a[First + 1], b[First + 1], ...
template <int First, class V, size_t... I>
FASTDET_INLINE V interleave(V a, V b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (First + I / 2 + I % 2 * sizeof...(I))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(First + I / 2 + I % 2 * sizeof...(I))...});
#endif
}

// Transposes a square of vectors in place.
template <class V, int N>
FASTDET_INLINE void transpose(V (&rows)[N]) {
  static_assert(sizeof(V) == N * sizeof(rows[0][0]));
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(N); ++round) {
    V mixed[N];
#pragma GCC unroll 8
    for (int i = 0; i < N / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + N / 2], std::make_index_sequence<N>{});
      mixed[2 * i + 1] = interleave<N / 2>(rows[i], rows[i + N / 2], std::make_index_sequence<N>{});
    }
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) rows[i] = mixed[i];
  }
}

}  // namespace fastdet::simd
