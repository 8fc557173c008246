// The epilogue's backward on the GPU. One pass, bound by bandwidth, writes the maps' gradients. A thread owns a few
// packs that all have the same channels (walk.h), and sums their bias and weight gradients in registers. Each block, or
// each warp in NCHW, reduces those to partial sums. A second, small launch adds the partial sums in a fixed order, so
// the result is deterministic.
#include "epilogue/window.h"

namespace fastdet::epilogue {
namespace {

constexpr int kUnrolled = 2;        // steps whose loads are in flight together
constexpr int kMinSteps = 4;        // in a simulated GTX 1080, 8 left SMs idle on a 128×38×38 map
constexpr int kMaxSteps = 64;       // keeps offsets within 32 bits
constexpr int kMaxBlocks = 4096;    // about: longer walks keep the second launch short
constexpr int kTotalThreads = 256;  // 2,500 simulated cycles, against 3,800 with 512
constexpr int kTotalChannels = 4;

template <class Real>
struct alignas(2 * sizeof(Real)) Sum {
  Real bias, weight;  // of the gradient, and of the gradient × the centred input

  __device__ __forceinline__ void add(Real grad, Real centred) { bias += grad, weight += grad * centred; }
  __device__ __forceinline__ void add(const Sum& other) { bias += other.bias, weight += other.weight; }
};

template <class Real, int Channels>
struct SumsShared {
  Sum<Real> sums[Channels][kThreads];
};

template <class Real, int N, bool ChannelsLast, int Channels>
__device__ __forceinline__ void store_partials(const Sum<Real> (&sums)[Channels], const Walk<N, ChannelsLast>& walk,
                                               const Tiling& tiling, Sum<Real>* partials) {
  if constexpr (ChannelsLast) {
    auto& shared = shared_memory<SumsShared<Real, Channels>>();
#pragma unroll
    for (int i = 0; i < Channels; ++i) shared.sums[i][threadIdx.x] = sums[i];
    __syncthreads();
    if (walk.is_idle()) return;
    const int own_row = tiling.by_columns.quotient(threadIdx.x), column = threadIdx.x - own_row * tiling.columns;
    for (int i = own_row; i < Channels; i += tiling.rows) {
      Sum<Real> total{};
      for (int row = 0; row < tiling.rows; ++row) total.add(shared.sums[i][row * tiling.columns + column]);
      partials[walk.slot + i] = total;
    }
  } else {
    const Sum<Real> total{warp_sum(sums[0].bias), warp_sum(sums[0].weight)};
    if (threadIdx.x % kWarpSize == 0 && !walk.is_idle()) partials[walk.slot] = total;
  }
}

template <class T, int N, bool ChannelsLast>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const Backward params, const Tiling tiling, Sum<Math<T>>* partials) {
  using Real = Math<T>;
  const Walk<N, ChannelsLast> walk(tiling);
  ScaleShift<Real> scale_shifts[walk.kChannels];
  walk.template read_scale_shifts<T>(params.affine, scale_shifts);
  Sum<Real> sums[walk.kChannels] = {};
  for (int first = 0; first < tiling.steps; first += kUnrolled) {
    Pack<T, N> grads[kUnrolled], outputs[kUnrolled] = {}, inputs[kUnrolled] = {};
#pragma unroll
    for (int step = 0; step < kUnrolled; ++step) {
      grads[step] = walk.template load<T>(params.grad, first + step);
      if (params.relu) outputs[step] = walk.template load<T>(params.output, first + step);
      if (params.input) inputs[step] = walk.template load<T>(params.input, first + step);
    }
#pragma unroll
    for (int step = 0; step < kUnrolled; ++step) {
      Real passed[N], scaled[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const ScaleShift<Real>& scale_shift = scale_shifts[i % walk.kChannels];
        passed[i] = params.relu && static_cast<Real>(outputs[step][i]) <= 0 ? 0 : static_cast<Real>(grads[step][i]);
        scaled[i] = passed[i] * scale_shift.scale;
        if (walk.owns(walk.at(first + step) + i)) {
          sums[i % walk.kChannels].add(passed[i], static_cast<Real>(inputs[step][i]) - scale_shift.mean);
        }
      }
      walk.template store<T>(params.grad_input, first + step, scaled);
      if (params.grad_sum) walk.template store<T>(params.grad_sum, first + step, passed);
    }
  }
  if (partials) store_partials(sums, walk, tiling, partials);
}

// Walks every window of the input, also those at an odd edge that have no pixel in `pooled`.
template <class T, int N, bool ChannelsLast>
__global__ void __launch_bounds__(kThreads)
    unpool_kernel(const Backward params, const Tiling tiling, Sum<Math<T>>* partials, const Shape pooled) {
  using Real = Math<T>;
  const Walk<N, ChannelsLast> walk(tiling);
  ScaleShift<Real> scale_shifts[walk.kChannels];
  walk.template read_scale_shifts<T>(params.affine, scale_shifts);
  Sum<Real> sums[walk.kChannels] = {};
  for (int step = 0; step < tiling.steps; ++step) {
    if (!walk.owns(walk.at(step))) continue;
    const Position position = walk.locate(step);
    Window<T, N, ChannelsLast> window;
    window.load(params, position);
    Pack<T, N> packs[4] = {};
    if (position.y < pooled.height && position.x < pooled.width) {
      const int64_t offset = offset_in<ChannelsLast>(pooled.channels, pooled.height, pooled.width, position);
      const Pack<T, N> grad = load_pack<N>(static_cast<const T*>(params.grad) + offset);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const auto winner = window.winner(i, scale_shifts[i]);
        const Real passed = params.relu && winner.after <= 0 ? 0 : static_cast<Real>(grad[i]);
        sums[i].add(passed, winner.before - scale_shifts[i].mean);
        const T scaled = static_cast<T>(passed * scale_shifts[i].scale);
#pragma unroll
        for (int corner = 0; corner < 4; ++corner) packs[corner][i] = corner == winner.corner ? scaled : T{};
      }
    }
    window.store(params.grad_input, packs);
  }
  if (partials) store_partials(sums, walk, tiling, partials);
}

template <class Real>
struct TotalShared {
  Sum<Real> sums[kTotalThreads];
};

template <class T>
__global__ void __launch_bounds__(kTotalThreads)
    total_kernel(const Backward params, const Sum<Math<T>>* __restrict__ partials, int64_t groups) {
  using Real = Math<T>;
  auto& shared = shared_memory<TotalShared<Real>>();
  const int channels = params.shape.channels, channel = blockIdx.x * kTotalChannels + threadIdx.x % kTotalChannels;
  Sum<Real> total{};
  if (channel < channels) {
#pragma unroll 4
    for (int64_t group = threadIdx.x / kTotalChannels; group < groups; group += kTotalThreads / kTotalChannels) {
      total.add(partials[group * channels + channel]);
    }
  }
  for (unsigned half = kTotalThreads / 2; half >= kTotalChannels; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) shared.sums[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x < half) total.add(shared.sums[threadIdx.x + half]);
  }
  if (threadIdx.x >= kTotalChannels || channel >= channels) return;
  static_cast<Real*>(params.grad_bias)[channel] = total.bias;
  if (!params.grad_weight) return;
  static_cast<Real*>(params.grad_weight)[channel] =
      total.weight * params.affine.scale_shift<T>(channel).inverse_deviation;
}

template <bool Pools>
void launch_both(const Backward& params, Context& context) {
  dispatch_walk<Pools ? Packs::kInPixels : Packs::kAnywhere>(params, [&]<class T, int N, bool Last>() {
    using Real = Math<T>;
    const Shape walked = params.shape.pooled(Pools ? Pool::kCeil : Pool::kNone);
    int64_t steps = std::clamp<int64_t>(ceil_div(walked.size(), kMaxBlocks * kThreads * N), kMinSteps, kMaxSteps);
    if (!Last) steps = std::min(steps, ceil_div(walked.pixels(), kWarpSize * N) + 1);
    const Tiling tiling(walked, N, round_up(steps, kUnrolled));
    Sum<Real>* partials = params.grad_bias ? context.scratch<Sum<Real>>(tiling.groups() * walked.channels) : nullptr;
    const size_t shared_bytes = Last ? sizeof(SumsShared<Real, N>) : 0;
    if constexpr (Pools) {
      launch(context, unpool_kernel<T, N, Last>, tiling.grid, tiling.threads, shared_bytes, params, tiling, partials,
             params.shape.pooled(params.pool));
    } else {
      launch(context, backward_kernel<T, N, Last>, tiling.grid, tiling.threads, shared_bytes, params, tiling, partials);
    }
    if (!partials) return;
    launch(context, total_kernel<T>, blocks_for(walked.channels, kTotalChannels), kTotalThreads,
           sizeof(TotalShared<Real>), params, partials, tiling.groups());
  });
}

}  // namespace

void run(const Backward& params, Context& context) {
  params.pool == Pool::kNone ? launch_both<false>(params, context) : launch_both<true>(params, context);
}

}  // namespace fastdet::epilogue
