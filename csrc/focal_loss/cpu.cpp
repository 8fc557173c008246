// The logits are one flat list, so any number of classes fills the vectors. Labels and rows' weights are spread over
// one chunk at a time, which stays in the L1 cache. Bound by arithmetic.
#include "common/cpu.h"

#include <numeric>
#include <vector>

#include "common/simd_math.h"
#include "focal_loss/focal_loss.h"

namespace fastdet::focal_loss {
namespace {

using simd::lanes, simd::Vec;

// Sums are formed chunk by chunk, so they do not depend on how threads divide the chunks.
constexpr int kChunk = 1024;
constexpr int kChunksPerThread = 32;

template <class T>
struct Cpu {
  using V = Vec<T>;

  static FASTDET_INLINE V abs(V x) { return greater(x, -x); }
  static FASTDET_INLINE V fma(V a, V b, V c) { return simd::fma(a, b, c); }
  static FASTDET_INLINE V exp(V x) { return simd::exp_to_one(x); }

  static FASTDET_INLINE V log1p(V x) {
    if constexpr (std::is_same_v<T, float>) return log1p_series<Cpu>(x);
    for (int i = 0; i < lanes<T>; ++i) x[i] = std::log1p(x[i]);
    return x;
  }

  // Of a positive, normal number.
  static FASTDET_INLINE V log(V x) {
    if constexpr (std::is_same_v<T, float>) {
      const auto bits = (Vec<int32_t>)x;
      const V exponent = __builtin_convertvector((bits >> 23) - 127, V), mantissa = (V)((bits & 0x7fffff) | 0x3f800000);
      return fma(exponent, simd::broadcast(std::numbers::ln2_v<float>), log1p(mantissa - 1));
    }
    for (int i = 0; i < lanes<T>; ++i) x[i] = std::log(x[i]);
    return x;
  }
};

// Up to kChunk logits of the stored type S. `at` counts from the chunk's start, and lanes past its end have weight 0.
template <class S, bool Squared>
class Chunk {
 public:
  using T = Math<S>;

  const int64_t first;
  const int size;

  Chunk(const Inputs& in, int64_t index)
      : first(index * kChunk), size(std::min<int64_t>(kChunk, in.count - first)), in_(in), focus_(in) {
    if (!in.labels && !in.row_weights) return;
    int64_t row = first / in.classes;
    for (int start = -(first % in.classes); start < size; start += in.classes) spread(row++, start);
  }

  template <class Stored>
  FASTDET_INLINE Vec<T> read(const void* all, int at) const {
    return simd::load(static_cast<const Stored*>(all) + first + at, size - at);
  }

  template <class Stored>
  FASTDET_INLINE void write(void* all, int at, Vec<T> values) const {
    simd::store(static_cast<Stored*>(all) + first + at, values, size - at);
  }

  FASTDET_INLINE Terms<Cpu<T>, Squared, T, Vec<T>> terms(int at) const {
    return {read<S>(in_.logits, at), in_.labels ? simd::load(targets_ + at) : read<S>(in_.targets, at), focus_};
  }

  FASTDET_INLINE Vec<T> weights(int at) const {
    if (in_.weights) return read<T>(in_.weights, at);
    const Vec<T> weights = in_.row_weights ? simd::load(weights_ + at) : simd::broadcast(T{1});
    return simd::iota<T>() < static_cast<T>(size - at) ? weights : Vec<T>{};
  }

 private:
  // The row may start before the chunk. Whole vectors are written, and the next row overwrites the excess.
  FASTDET_INLINE void spread(int64_t row, int start) {
    const int end = std::min(start + in_.classes, size);
    const auto fill = [&](T* values, T value) {
      for (int at = std::max(start, 0); at < end; at += lanes<T>) simd::store(values + at, simd::broadcast(value));
    };
    if (in_.row_weights) fill(weights_, static_cast<const T*>(in_.row_weights)[row]);
    if (!in_.labels) return;
    const int64_t label = in_.labels[row];
    fill(targets_, other_targets<T>(label, in_.classes));
    if (label >= std::max(-start, 0) && label < end - start) targets_[start + label] = 1;
  }

  const Inputs in_;
  const Focus<T> focus_;
  alignas(64) T targets_[kChunk + lanes<T>], weights_[kChunk + lanes<T>];
};

template <class S, bool Squared>
void forward(const ForwardParams& params) {
  using T = Math<S>;
  std::vector<T> sums(ceil_div(params.inputs.count, kChunk));
  parallel_for(sums.size(), kChunksPerThread, [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    for (int64_t index = begin; index < end; ++index) {
      const Chunk<S, Squared> chunk(params.inputs, index);
      Vec<T> sum{};
      for (int at = 0; at < chunk.size; at += lanes<T>) {
        const Vec<T> loss = chunk.terms(at).loss(chunk.weights(at));
        if (!params.reduce) chunk.template write<T>(params.loss, at, loss);
        sum += loss;
      }
      sums[index] = simd::sum(sum);
    }
  });
  if (params.reduce)
    *static_cast<T*>(params.loss) = std::accumulate(sums.begin(), sums.end(), 0.0) * params.inputs.factor;
}

template <class S, bool Squared>
void backward(const BackwardParams& params) {
  using T = Math<S>;
  const Vec<T> common = simd::broadcast(static_cast<T>(*static_cast<const T*>(params.grad) * params.inputs.factor));
  const int64_t chunks = ceil_div(params.inputs.count, kChunk);
  parallel_for(chunks, kChunksPerThread, [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    for (int64_t index = begin; index < end; ++index) {
      const Chunk<S, Squared> chunk(params.inputs, index);
      for (int at = 0; at < chunk.size; at += lanes<T>) {
        const auto terms = chunk.terms(at);
        const Vec<T> weight = chunk.weights(at);
        const Vec<T> grad = params.grad_per_logit ? chunk.template read<T>(params.grad, at) : common;
        chunk.template write<S>(params.grad_logits, at, terms.by_logit(weight, grad));
        if (params.grad_targets) chunk.template write<S>(params.grad_targets, at, terms.by_target(weight, grad));
      }
    }
  });
}

}  // namespace

void run(const ForwardParams& params, Context&) {
  dispatch(params.inputs, [&]<class S, class Squared>(S, Squared) { forward<S, Squared::value>(params); });
}

void run(const BackwardParams& params, Context&) {
  dispatch(params.inputs, [&]<class S, class Squared>(S, Squared) { backward<S, Squared::value>(params); });
}

}  // namespace fastdet::focal_loss
