// The sigmoid focal loss on the GPU. The logits are one flat list, and a thread takes four neighbours at a time in a
// grid-stride loop, whatever the number of classes. It divides once to find its row, and then steps. Bound by
// bandwidth.
//
// To reduce the loss, each block writes its sum and a second launch adds those (common/sum_cuda.h). There are no
// atomics, so the result repeats exactly on a given GPU. Backward is one launch with no sums.
#include "common/cuda.h"

#include <algorithm>
#include <numbers>

#include "common/sum_cuda.h"
#include "focal_loss/focal_loss.h"

namespace fastdet::focal_loss {
namespace {

constexpr int kThreads = kSumThreads;
constexpr int kGroup = 4;
constexpr int kBlocksPerMultiprocessor = 12;  // whole waves, whether 2, 3, 4 or 6 blocks are resident

// Left to itself, ptxas spills a register of the float64 kernels on sm_90.
template <class T>
constexpr int kResidentBlocks = sizeof(T) == 8 ? 2 : 4;

template <class T>
struct Gpu {
  static __device__ __forceinline__ T abs(T x) { return std::abs(x); }
  static __device__ __forceinline__ T fma(T a, T b, T c) { return std::fma(a, b, c); }
  static __device__ __forceinline__ T log(T x) { return std::log(x); }

  // A fifth of the instructions of `exp`. Rounding the product is like moving the logit by about an ulp.
  static __device__ __forceinline__ T exp(T x) { return std::exp2(x * std::numbers::log2e_v<T>); }

  static __device__ __forceinline__ T log1p(T x) {
    if constexpr (std::is_same_v<T, float>) {
      return log1p_series<Gpu>(x);
    } else {
      return std::log1p(x);
    }
  }
};

// A logit's place, or the way from one to another.
struct Place {
  int64_t offset, row;
  int column;

  static FASTDET_HOST_DEVICE Place of(int64_t offset, int classes) {
    const int64_t row = offset / classes;
    return {offset, row, static_cast<int>(offset - row * classes)};
  }

  __device__ __forceinline__ void advance(const Place& step, int classes) {
    offset += step.offset, row += step.row, column += step.column;
    if (column >= classes) column -= classes, ++row;
  }
};

template <class Stored, int N>
__device__ __forceinline__ Pack<Math<Stored>, N> read(const void* all, int64_t offset) {
  const Pack<Stored, N> stored = load_pack<N>(static_cast<const Stored*>(all) + offset);
  Pack<Math<Stored>, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = stored[i];
  return values;
}

// Calls `use(i, its row's value, its column)` for N logits.
template <int N, class Value, class Use>
__device__ __forceinline__ void read_rows(const Value* values, Place place, int classes, const Use& use) {
  if (place.column + N <= classes) {
    const Value value = __ldg(values + place.row);
#pragma unroll
    for (int i = 0; i < N; ++i) use(i, value, place.column + i);
    return;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    use(i, __ldg(values + place.row), place.column);
    place.advance({1, 0, 1}, classes);
  }
}

// N neighbouring logits of the stored type S.
template <class S, int N>
struct Group {
  using T = Math<S>;

  int64_t offset;
  Pack<T, N> logits, targets, weights;

  __device__ __forceinline__ Group(const Inputs& in, const Place& place)
      : offset(place.offset), logits(read<S, N>(in.logits, offset)) {
    if (in.labels) {
      read_rows<N>(in.labels, place, in.classes, [&](int i, int64_t label, int column) {
        const T others = other_targets<T>(label, in.classes);
        targets[i] = (others == 0 ? static_cast<int>(label) : -1) == column ? 1 : others;
      });
    } else {
      targets = read<S, N>(in.targets, offset);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) weights[i] = 1;
    if (in.weights) weights = read<T, N>(in.weights, offset);
    if (in.row_weights) {
      read_rows<N>(static_cast<const T*>(in.row_weights), place, in.classes,
                   [&](int i, T weight, int) { weights[i] = weight; });
    }
  }

  // Negatives that share a weight. The compiler drops all that their targets and weights would need.
  __device__ __forceinline__ Group(int64_t offset, const Pack<T, N>& logits, T weight)
      : offset(offset), logits(logits) {
#pragma unroll
    for (int i = 0; i < N; ++i) targets[i] = 0, weights[i] = weight;
  }

  template <bool Squared>
  __device__ __forceinline__ Terms<Gpu<T>, Squared, T, T> terms(int i, const Focus<T>& focus) const {
    return {logits[i], targets[i], focus};
  }
};

// Calls `body` with each of this thread's groups. The thread whose last group is cut short takes its logits singly.
// With labels nearly every group is four negatives of one row, which γ = 2 has a shorter way for: in the simulator
// `focal-sum` then takes 41 instructions a logit, against 51.
template <class S, bool Squared, class Body>
__device__ __forceinline__ void for_each_group(const Inputs& in, const Place& step, const Body& body) {
  using T = Math<S>;
  Place place = Place::of((blockIdx.x * kThreads + threadIdx.x) * kGroup, in.classes);
  // Where most warps have a group that spans two rows, they would take both ways.
  const bool rarely_spans = in.classes % kGroup == 0 || in.classes >= 4 * kWarpSize * kGroup;
  const int last_short_column = in.labels && !in.weights && rarely_spans ? in.classes - kGroup : -1;
  for (; place.offset <= in.count - kGroup; place.advance(step, in.classes)) {
    if (Squared && place.column <= last_short_column) {
      const auto logits = read<S, kGroup>(in.logits, place.offset);
      const uint64_t label = __ldg(in.labels + place.row);
      const T weight = in.row_weights ? __ldg(static_cast<const T*>(in.row_weights) + place.row) : 1;
      if (label <= static_cast<unsigned>(in.classes) && static_cast<unsigned>(label) - place.column >= kGroup) {
        body(Group<S, kGroup>(place.offset, logits, weight));
        continue;
      }
    }
    body(Group<S, kGroup>(in, place));
  }
#pragma unroll 1
  for (; place.offset < in.count; place.advance({1, 0, 1}, in.classes)) body(Group<S, 1>(in, place));
}

// Writes each logit's loss, or each block's sum.
template <class S, bool Squared, class T = Math<S>>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    forward_kernel(Inputs in, Focus<T> focus, Place step, bool reduce, T* __restrict__ losses) {
  T sum = 0;
  for_each_group<S, Squared>(in, step, [&]<int N>(const Group<S, N>& group) {
    Pack<T, N> loss;
#pragma unroll
    for (int i = 0; i < N; ++i) sum += loss[i] = group.template terms<Squared>(i, focus).loss(group.weights[i]);
    if (!reduce) store_pack(losses + group.offset, loss);
  });
  if (!reduce) return;
  sum = block_sum(sum);
  if (threadIdx.x == 0) losses[blockIdx.x] = sum;
}

template <class S, bool Squared, class T = Math<S>>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    backward_kernel(BackwardParams params, Focus<T> focus, Place step, T factor) {
  const T common = *static_cast<const T*>(params.grad) * factor;
  for_each_group<S, Squared>(params.inputs, step, [&]<int N>(const Group<S, N>& group) {
    Pack<T, N> grad;
#pragma unroll
    for (int i = 0; i < N; ++i) grad[i] = common;
    if (params.grad_per_logit) grad = read<T, N>(params.grad, group.offset);
    Pack<S, N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = group.template terms<Squared>(i, focus).by_logit(group.weights[i], grad[i]);
    store_pack(static_cast<S*>(params.grad_logits) + group.offset, result);
    if (!params.grad_targets) return;
#pragma unroll
    for (int i = 0; i < N; ++i)
      result[i] = group.template terms<Squared>(i, focus).by_target(group.weights[i], grad[i]);
    store_pack(static_cast<S*>(params.grad_targets) + group.offset, result);
  });
}

struct Grid {
  unsigned blocks;
  Place step;

  Grid(const Inputs& in, const Context& context)
      : blocks(std::min<int64_t>(ceil_div(in.count, kThreads * kGroup),
                                 kBlocksPerMultiprocessor * context.multiprocessors)),
        step(Place::of(int64_t{blocks} * kThreads * kGroup, in.classes)) {}
};

}  // namespace

void run(const ForwardParams& params, Context& context) {
  const Inputs& in = params.inputs;
  const Grid grid(in, context);
  dispatch(in, [&]<class S, class Squared>(S, Squared) {
    using T = Math<S>;
    T* loss = static_cast<T*>(params.loss);
    T* first_output = params.reduce ? context.scratch<T>(grid.blocks) : loss;
    if (grid.blocks) {
      launch(context, forward_kernel<S, Squared::value>, grid.blocks, kThreads, sizeof(SumShared), in, Focus<T>(in),
             grid.step, params.reduce, first_output);
    }
    if (params.reduce) add_up(context, first_output, grid.blocks, in.factor, loss);
  });
}

void run(const BackwardParams& params, Context& context) {
  const Inputs& in = params.inputs;
  const Grid grid(in, context);
  dispatch(in, [&]<class S, class Squared>(S, Squared) {
    launch(context, backward_kernel<S, Squared::value>, grid.blocks, kThreads, 0, params, Focus<Math<S>>(in), grid.step,
           static_cast<Math<S>>(in.factor));
  });
}

}  // namespace fastdet::focal_loss
