// The IoU losses on the CPU. A thread owns a range of chunks, and takes a vector of pairs at a time, transposed in
// registers. Bound by arithmetic.
#include "common/cpu.h"

#include <numeric>
#include <vector>

#include "common/box_vectors.h"
#include "common/simd_math.h"
#include "iou_loss/iou_loss.h"

namespace fastdet::iou_loss {
namespace {

using simd::lanes, simd::Vec;

// Sums are formed chunk by chunk, so they do not depend on how threads divide the chunks.
constexpr int kChunk = 256;
constexpr int kChunksPerThread = 16;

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
    return simd::load_boxes(static_cast<const T*>(all) + 4 * first, left());
  }

  FASTDET_INLINE void write(void* all, const Box<Vec<T>>& boxes) const {
    simd::store_boxes(static_cast<T*>(all) + 4 * first, boxes, left());
  }

  template <Kind K>
  FASTDET_INLINE Loss<K, T, Vec<T>> loss() const {
    return {boxes(pairs.boxes1), boxes(pairs.boxes2), static_cast<T>(pairs.eps),
            [](Vec<T> y, Vec<T> x) { return simd::atan2(y, x); }};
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

template <Kind K, class T>
void forward(const ForwardParams& params) {
  const Pairs& pairs = params.pairs;
  T* losses = static_cast<T*>(params.loss);
  std::vector<T> sums(ceil_div(pairs.count, kChunk));
  for_each_chunk(pairs.count, [&](int64_t chunk, int64_t begin, int64_t end) __attribute__((flatten)) {
    Vec<T> sum{};
    for (Rows<T> rows{pairs, begin}; rows.first < end; rows.first += lanes<T>) {
      const Vec<T> loss = rows.template loss<K>().value(rows.weight());
      if (!params.reduce) simd::store(losses + rows.first, loss, rows.left());
      sum += loss;
    }
    sums[chunk] = simd::sum(sum);
  });
  if (params.reduce) *losses = std::accumulate(sums.begin(), sums.end(), 0.0) * pairs.factor;
}

template <Kind K, class T>
void backward(const BackwardParams& params) {
  const Pairs& pairs = params.pairs;
  for_each_chunk(pairs.count, [&](int64_t, int64_t begin, int64_t end) __attribute__((flatten)) {
    const Vec<T> common = simd::broadcast(static_cast<T>(*static_cast<const T*>(params.grad) * pairs.factor));
    for (Rows<T> rows{pairs, begin}; rows.first < end; rows.first += lanes<T>) {
      const auto loss = rows.template loss<K>();
      const Vec<T> weight = rows.weight(), grad = params.grad_per_pair ? rows.values(params.grad) : common;
      if (params.grad1) rows.write(params.grad1, loss.gradient1(weight, grad));
      if (params.grad2) rows.write(params.grad2, loss.gradient2(weight, grad));
    }
  });
}

}  // namespace

void run(const ForwardParams& params, Context&) {
  dispatch(params.pairs, [&]<class T, Kind K>(T, overlap::KindTag<K>) { forward<K, T>(params); });
}

void run(const BackwardParams& params, Context&) {
  dispatch(params.pairs, [&]<class T, Kind K>(T, overlap::KindTag<K>) { backward<K, T>(params); });
}

}  // namespace fastdet::iou_loss
