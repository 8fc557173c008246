// A vector of pairs at a time, transposed in registers. Bound by arithmetic.
#include "common/cpu.h"

#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

#include "ciou/ciou.h"

namespace fastdet::ciou {
namespace {

using simd::lanes, simd::Vec;

// Sums are formed chunk by chunk, so they do not depend on how threads share the chunks.
constexpr int kChunk = 256;
constexpr int kChunksPerThread = 16;

struct Atan2 {
  // Folds the angle into ±π/8, where eight terms of the Taylor series are right to 2e-8.
  FASTDET_INLINE Vec<float> operator()(Vec<float> y, Vec<float> x) const {
    constexpr float kPi = std::numbers::pi_v<float>;
    const Vec<float> across = greater(x, -x), up = greater(y, -y);
    const Vec<float> low = lesser(across, up), high = greater(across, up);
    const auto steep = low > high * (std::numbers::sqrt2_v<float> - 1);
    const Vec<float> t = (steep ? low - high : low) / (steep ? low + high : high), square = t * t;
    Vec<float> series = simd::broadcast(-1.f / 15);
    for (int n = 6; n >= 0; --n)
      series = simd::fma(series, square, simd::broadcast((n % 2 ? -1.f : 1.f) / (2 * n + 1)));
    Vec<float> angle = steep ? series * t + kPi / 4 : series * t;
    angle = up > across ? kPi / 2 - angle : angle;
    angle = x < 0 ? kPi - angle : angle;
    return y < 0 ? -angle : angle;
  }

  FASTDET_INLINE Vec<double> operator()(Vec<double> y, Vec<double> x) const {
    for (int i = 0; i < lanes<double>; ++i) y[i] = std::atan2(y[i], x[i]);
    return y;
  }
};

// Riffles the four vectors as one deck. log2(lanes) rounds turn rows of boxes into coordinates, and two turn them back.
template <int Rounds, class T>
FASTDET_INLINE Box<Vec<T>> riffle(const Box<Vec<T>>& deck) {
  if constexpr (Rounds == 0) {
    return deck;
  } else {
    constexpr int kHalf = lanes<T> / 2;
    constexpr std::make_index_sequence<lanes<T>> kLanes;
    return riffle<Rounds - 1, T>(
        {simd::interleave<0>(deck.x1, deck.x2, kLanes), simd::interleave<kHalf>(deck.x1, deck.x2, kLanes),
         simd::interleave<0>(deck.y1, deck.y2, kLanes), simd::interleave<kHalf>(deck.y1, deck.y2, kLanes)});
  }
}

// The vector of rows that starts at `first`. Rows past the end read as zero, and are not written.
template <class T>
struct Rows {
  const Pairs& pairs;
  int64_t first;

  FASTDET_INLINE int64_t left() const { return pairs.count - first; }
  FASTDET_INLINE Vec<T> values(const void* all) const { return simd::load(static_cast<const T*>(all) + first, left()); }

  FASTDET_INLINE Vec<T> weight() const {
    if (pairs.weight) return values(pairs.weight);
    return simd::iota<T>() < static_cast<T>(left()) ? simd::broadcast(T{1}) : Vec<T>{};
  }

  FASTDET_INLINE Box<Vec<T>> boxes(const void* all) const {
    const auto part = [&](int i) {
      const int64_t skipped = std::min<int64_t>(i * lanes<T>, 4 * left());
      return simd::load(static_cast<const T*>(all) + 4 * first + skipped, 4 * left() - skipped);
    };
    return riffle<__builtin_ctz(lanes<T>), T>({part(0), part(1), part(2), part(3)});
  }

  FASTDET_INLINE void write(void* all, const Box<Vec<T>>& boxes) const {
    const Box<Vec<T>> rows = riffle<2, T>(boxes);
    const auto part = [&](int i, Vec<T> values) {
      const int64_t skipped = std::min<int64_t>(i * lanes<T>, 4 * left());
      simd::store(static_cast<T*>(all) + 4 * first + skipped, values, 4 * left() - skipped);
    };
    part(0, rows.x1), part(1, rows.y1), part(2, rows.x2), part(3, rows.y2);
  }

  FASTDET_INLINE Terms<T, Vec<T>> terms() const {
    return {boxes(pairs.boxes1), boxes(pairs.boxes2), static_cast<T>(pairs.eps), Atan2{}};
  }
};

// Calls `body(chunk, first row, end row)` for every chunk.
template <class Body>
void for_each_chunk(int64_t count, const Body& body) {
  parallel_for(ceil_div(count, kChunk), kChunksPerThread, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; ++chunk)
      body(chunk, chunk * kChunk, std::min((chunk + 1) * kChunk, count));
  });
}

template <class T>
void forward(const ForwardParams& params) {
  const Pairs& pairs = params.pairs;
  T* losses = static_cast<T*>(params.loss);
  std::vector<T> sums(ceil_div(pairs.count, kChunk));
  for_each_chunk(pairs.count, [&](int64_t chunk, int64_t begin, int64_t end) __attribute__((flatten)) {
    Vec<T> sum{};
    for (Rows<T> rows{pairs, begin}; rows.first < end; rows.first += lanes<T>) {
      const Vec<T> loss = rows.terms().loss(rows.weight());
      if (!params.reduce) simd::store(losses + rows.first, loss, rows.left());
      sum += loss;
    }
    sums[chunk] = simd::sum(sum);
  });
  if (params.reduce) *losses = std::accumulate(sums.begin(), sums.end(), 0.0) * pairs.factor;
}

template <class T>
void backward(const BackwardParams& params) {
  const Pairs& pairs = params.pairs;
  for_each_chunk(pairs.count, [&](int64_t, int64_t begin, int64_t end) __attribute__((flatten)) {
    const Vec<T> common = simd::broadcast(static_cast<T>(*static_cast<const T*>(params.grad) * pairs.factor));
    for (Rows<T> rows{pairs, begin}; rows.first < end; rows.first += lanes<T>) {
      const auto terms = rows.terms();
      const Vec<T> weight = rows.weight(), grad = params.grad_per_pair ? rows.values(params.grad) : common;
      if (params.grad1) rows.write(params.grad1, terms.gradient1(weight, grad));
      if (params.grad2) rows.write(params.grad2, terms.gradient2(weight, grad));
    }
  });
}

}  // namespace

void run(const ForwardParams& params, Context&) {
  dispatch_math(params.pairs.dtype, [&]<class T>(T) { forward<T>(params); });
}

void run(const BackwardParams& params, Context&) {
  dispatch_math(params.pairs.dtype, [&]<class T>(T) { backward<T>(params); });
}

}  // namespace fastdet::ciou
