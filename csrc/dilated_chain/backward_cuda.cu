// A stage's backward: the input's gradient, the weights', a sum of their partial results in a fixed order, and with
// batch statistics one more pass over the input. The activation is recomputed. tile_cuda.h describes a block's shape.
#include <algorithm>

#include "dilated_chain/tile_cuda.h"

namespace fastdet::dilated_chain {
namespace {

template <class M>
struct Partials {
  int spans, shares;
  Pack<M, 2>* norms;  // [heads, channels, spans]: what NormSums holds
  M* weights;         // [shares, heads, outputs, channels]
  M* correction;      // [3, channels]
};

template <class M>
union InputShared {
  Operands<M, kTall<M>> operands;
  ColumnSums<M> columns;
};

// A block owns a tile of the input, and keeps its gradient in registers over all heads. Bound by arithmetic.
template <class T, class M = Math<T>>
__global__ void __launch_bounds__(kThreads) input_gradient_kernel(const Backward p, const Partials<M> partials) {
  constexpr int kOwn = kTall<T>;
  auto& shared = shared_memory<InputShared<M>>();
  const Stage& stage = p.stage;
  const Place place = place_in<T>(stage.input);
  const View<T> target = view_of<T>(stage.input, p.grad_input, place.span).from(0, place.channel);
  const Slot slot = target.slot();
  const View<const T> input = view_of<const T>(stage.input, stage.input.data, place.span).from(0, place.channel);
  Fragment<M, kOwn> grad_x{};
  if (p.add) grad_x = convert<M>(fetch<kOwn>(target, slot));

  for (int head = 0; head < stage.heads; ++head) {
    Fragment<M, kOwn> grad_active{};
    for (int output = 0; output < stage.outputs; output += kColumns) {
      const auto grad = outputs_of(stage, static_cast<const M*>(p.grad_output), head, place.span).from(0, output);
      const auto weights = weights_of<M>(stage, head).from(output, place.channel);
      __syncthreads();
      shared.operands.left.keep(grad.slot(), fetch<kOwn>(grad, grad.slot()));
      shared.operands.right.keep(weights.slot(), fetch<kSquare>(weights, weights.slot()));
      __syncthreads();
      shared.operands.multiply(slot, stage.outputs - output, grad_active);
    }
    const auto x = fetch<kOwn>(input, slot);  // from cache after the first head, which leaves room for a second block
    const Affine<M> norm(stage, head, place.channel + slot.column);
    Quad<M> plain{}, centred{};
    for_each<kOwn>([&](int r, int i) {
      const M value = static_cast<M>(x.at[r][i]), passed = norm(value, i) <= 0 ? 0 : grad_active.at[r][i];
      plain[i] += passed;
      centred[i] = fma(passed, value - norm.mean[i], centred[i]);
      grad_x.at[r][i] = fma(passed, norm.scale[i], grad_x.at[r][i]);
    });
    __syncthreads();
    const Pack<M, 2> sums = shared.columns.add(slot, plain, centred);
    if (const int column = threadIdx.x; column < min(kColumns, target.columns)) {
      partials.norms[(int64_t{head} * stage.input.channels + place.channel + column) * partials.spans + place.index] =
          sums;
    }
  }
  put(target, slot, convert<T>(grad_x));
}

// A block owns 16 × Own channels by 48 outputs of one head, over every `shares`-th span of 48 pixels. Blocks that read
// the same pixels are neighbours. Bound by arithmetic.
template <class T, int Own, class M = Math<T>>
__global__ void __launch_bounds__(kThreads) weight_gradient_kernel(const Backward p, const Partials<M> partials) {
  auto& operands = shared_memory<Operands<M, Own>>();
  const Stage& stage = p.stage;
  const int groups = ceil_div(stage.outputs, kColumns), job = blockIdx.x / groups, share = blockIdx.y;
  const int head = job % stage.heads, channel = job / stage.heads * Own * kThreadRows;
  const int output = blockIdx.x % groups * kColumns, channels = stage.input.channels,
            spans = stage.input.spans(kColumns);
  const auto input_at = [&](const Span& span) {
    return view_of<const T>(stage.input, stage.input.data, span).from(0, channel).transposed();
  };
  const auto grad_at = [&](const Span& span) {
    return outputs_of(stage, static_cast<const M*>(p.grad_output), head, span).from(0, output);
  };
  M* own = partials.weights + (int64_t{share} * stage.heads + head) * stage.outputs * channels;
  const View<M> target = View<M>{own, 1, channels, channels, stage.outputs}.from(channel, output);

  Span span = stage.input.span(share, kColumns);
  const Slot input_slot = input_at(span).slot(), grad_slot = grad_at(span).slot(), slot = target.slot();
  const Affine<M, Own> norm(stage, head, channel + input_slot.row, kThreadRows);
  Fragment<M, Own> sums{};
  auto x = fetch<Own>(input_at(span), input_slot);
  auto grad = fetch<kSquare>(grad_at(span), grad_slot);
  for (int index = share; index < spans; index += partials.shares) {
    auto active = convert<M>(x);
    for_each<Own>([&](int r, int i) { active.at[r][i] = relu(norm(active.at[r][i], r)); });
    __syncthreads();
    operands.left.keep(input_slot, active);
    operands.right.keep(grad_slot, grad);
    __syncthreads();
    const int pixels = span.count;
    if (index + partials.shares < spans) {
      span = stage.input.span(index + partials.shares, kColumns);
      x = fetch<Own>(input_at(span), input_slot);
      grad = fetch<kSquare>(grad_at(span), grad_slot);
    }
    operands.multiply(slot, pixels, sums);
  }
  put(target, slot, sums);
}

// The first `norm_blocks` blocks give each channel's norms a warp. The others give each weight a thread.
template <class M>
__global__ void __launch_bounds__(kThreads)
    finish_kernel(const Backward p, const Partials<M> partials, unsigned norm_blocks) {
  const Stage& stage = p.stage;
  const int channels = stage.input.channels;
  if (blockIdx.x < norm_blocks) {
    const int channel = blockIdx.x * kWarps + threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    if (channel >= channels) return;
    return finish_norms(p, channel, partials.correction, lane == 0, [&](int head) {
      const Pack<M, 2>* parts = partials.norms + (int64_t{head} * channels + channel) * partials.spans;
      double plain = 0, centred = 0;
      for (int span = lane; span < partials.spans; span += kWarpSize)
        plain += parts[span][0], centred += parts[span][1];
      return NormSums{warp_sum(plain), warp_sum(centred)};
    });
  }
  const int64_t index = int64_t{blockIdx.x - norm_blocks} * kThreads + threadIdx.x;
  const int64_t count = int64_t{stage.heads} * stage.outputs * channels;
  if (index >= count) return;
  M sum = 0;
#pragma unroll 8
  for (int share = 0; share < partials.shares; ++share) sum += partials.weights[share * count + index];
  const int row = index / channels, head = row / stage.outputs;
  const int64_t weight = stage.head[head].weight + row % stage.outputs * stage.head[head].weight_stride;
  static_cast<M*>(p.grad_parameters)[weight + index - int64_t{row} * channels] = sum;
}

// One block per tile. Bound by bandwidth.
template <class T, class M = Math<T>>
__global__ void __launch_bounds__(kThreads)
    correct_kernel(const Map input, void* grad_input, const M* __restrict__ correction) {
  const Place place = place_in<T>(input);
  const View<T> target = view_of<T>(input, grad_input, place.span).from(0, place.channel);
  const Slot slot = target.slot();
  const auto x = fetch<kTall<T>>(view_of<const T>(input, input.data, place.span).from(0, place.channel), slot);
  auto grad = convert<M>(fetch<kTall<T>>(target, slot));
  const Affine<M> term(correction, input.channels, place.channel + slot.column, input.channels);
  for_each<kTall<T>>([&](int r, int i) { grad.at[r][i] += term(static_cast<M>(x.at[r][i]), i); });
  put(target, slot, convert<T>(grad));
}

template <class T, int Own>
void backward(const Backward& p, Context& context) {
  using M = Math<T>;
  const Map& input = p.stage.input;
  const int64_t columns = int64_t{p.stage.heads} * input.channels, weights = columns * p.stage.outputs;
  const int owners = ceil_div(input.channels, Own * kThreadRows) * p.stage.heads * ceil_div(p.stage.outputs, kColumns);
  // Two blocks fit a multiprocessor, so this many shares make one full wave.
  const int shares = std::clamp(2 * context.multiprocessors / owners, 1, input.spans(kColumns));
  const int spans = input.spans(kTilePixels<T>);
  const Partials<M> partials{spans, shares, context.scratch<Pack<M, 2>>(columns * spans),
                             context.scratch<M>(shares * weights), context.scratch<M>(3 * input.channels)};
  const unsigned norm_blocks = blocks_for(input.channels, kWarps);
  launch(context, input_gradient_kernel<T>, tiles_of<T>(input), kThreads, sizeof(InputShared<M>), p, partials);
  launch(context, weight_gradient_kernel<T, Own>, dim3(owners, shares), kThreads, sizeof(Operands<M, Own>), p,
         partials);
  launch(context, finish_kernel<M>, norm_blocks + blocks_for(weights, kThreads), kThreads, 0, p, partials, norm_blocks);
  if (p.stage.uses_batch()) {
    launch(context, correct_kernel<T>, tiles_of<T>(input), kThreads, 0, input, p.grad_input, partials.correction);
  }
}

}  // namespace

void run(const Backward& p, Context& context) {
  // The narrow stages would leave most of a tall tile empty.
  if (p.stage.input.dtype == Dtype::Float && p.stage.input.channels <= kColumns)
    return backward<float, kSquare>(p, context);
  dispatch_floating(p.stage.input.dtype,
                    [&](auto zero) { backward<decltype(zero), kTall<decltype(zero)>>(p, context); });
}

}  // namespace fastdet::dilated_chain
