// The forward stages and the batch's statistics. tile_cuda.h describes the shape of a block.
#include <algorithm>

#include "dilated_chain/tile_cuda.h"

namespace fastdet::dilated_chain {
namespace {

template <class M>
__global__ void fold_running_kernel(const FoldRunning p) {
  const Norm norm = p.norm[blockIdx.y];
  const int channel = blockIdx.x * kThreads + threadIdx.x;
  if (channel < norm.channels) fold_running<M>(p, norm, channel);
}

// One block per tile, writing its entries of `parts` [channels, spans]. Bound by bandwidth.
template <class T, class M = Math<T>>
__global__ void __launch_bounds__(kThreads) measure_kernel(const Map input, SpanMoments<M>* __restrict__ parts) {
  const Place place = place_in<T>(input);
  const View<const T> view = view_of<const T>(input, input.data, place.span).from(0, place.channel);
  const Slot slot = view.slot();
  const auto x = convert<M>(fetch<kTall<T>>(view, slot));
  const Quad<M> pivot = convert<M>(fetch<1>(view, {0, slot.column})).at[0];
  Quad<M> sum{}, squares{};
  for_each<kTall<T>>([&](int r, int i) {
    const M distance = slot.row + r * kThreadRows < view.rows ? x.at[r][i] - pivot[i] : 0;
    sum[i] += distance;
    squares[i] = fma(distance, distance, squares[i]);
  });
  const Pack<M, 2> sums = shared_memory<ColumnSums<M>>().add(slot, sum, squares);
  const int column = threadIdx.x;
  if (column >= min(kColumns, view.columns)) return;
  const int64_t part = int64_t{place.channel + column} * input.spans(kTilePixels<T>) + place.index;
  parts[part] = {static_cast<M>(view.data[column * view.column_stride]), sums[0], sums[1]};
}

// One warp per channel.
template <class M>
__global__ void __launch_bounds__(kThreads)
    fold_batch_kernel(const Stage stage, const SpanMoments<M>* __restrict__ parts) {
  const int channel = blockIdx.x * kWarps + threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  if (channel >= stage.input.channels) return;
  const int spans = stage.input.spans(kTilePixels<M>);
  parts += int64_t{channel} * spans;
  Moments moments{parts[0].pivot};
  for (int span = lane; span < spans; span += kWarpSize)
    moments.add(parts[span], stage.input.span(span, kTilePixels<M>).count);
  moments.sum = warp_sum(moments.sum);
  moments.squares = warp_sum(moments.squares);
  if (lane == 0) fold_batch<M>(stage, channel, moments);
}

// A block owns a tile of pixels and 48 outputs of one head, and applies the head's BN-ReLU on the way from registers to
// shared memory. The blocks of one tile are neighbours, so the input leaves device memory once and L2 serves the rest.
// Bound by arithmetic: the next operands are on their way while these are multiplied.
template <class T, class M = Math<T>>
__global__ void __launch_bounds__(kThreads) forward_kernel(const Forward p) {
  constexpr int kOwn = kTall<T>;
  auto& operands = shared_memory<Operands<M, kOwn>>();
  const Stage& stage = p.stage;
  const int groups = ceil_div(stage.outputs, kColumns), job = blockIdx.x / groups;
  const int head = job % stage.heads, first_output = blockIdx.x % groups * kColumns, channels = stage.input.channels;
  const Span span = stage.input.span(job / stage.heads, kTilePixels<T>);
  const View<const T> input = view_of<const T>(stage.input, stage.input.data, span);
  const View<const M> weights = weights_of<M>(stage, head).from(first_output, 0).transposed();
  const View<M> output = outputs_of(stage, static_cast<M*>(p.output), head, span).from(0, first_output);
  const Slot input_slot = input.slot(), weight_slot = weights.slot(), slot = output.slot();

  Fragment<M, kOwn> sums{};
  if (p.add) sums = fetch<kOwn>(output, slot);
  auto x = fetch<kOwn>(input, input_slot);
  auto w = fetch<kSquare>(weights, weight_slot);
  for (int channel = 0; channel < channels; channel += kColumns) {
    const Affine<M> norm(stage, head, channel + input_slot.column);
    auto active = convert<M>(x);
    for_each<kOwn>([&](int r, int i) { active.at[r][i] = relu(norm(active.at[r][i], i)); });
    __syncthreads();
    operands.left.keep(input_slot, active);
    operands.right.keep(weight_slot, w);
    __syncthreads();
    if (const int next = channel + kColumns; next < channels) {
      x = fetch<kOwn>(input.from(0, next), input_slot);
      w = fetch<kSquare>(weights.from(next, 0), weight_slot);
    }
    operands.multiply(slot, channels - channel, sums);
  }
  put(output, slot, sums);
}

}  // namespace

void run(const FoldRunning& p, Context& context) {
  int widest = 0;
  for (int n = 0; n < p.norms; ++n) widest = std::max(widest, p.norm[n].channels);
  dispatch_math(p.state.math, [&](auto zero) {
    launch(context, fold_running_kernel<decltype(zero)>, dim3(blocks_for(widest, kThreads), p.norms), kThreads, 0, p);
  });
}

void run(const FoldBatch& p, Context& context) {
  const Map& input = p.stage.input;
  dispatch_floating(input.dtype, [&](auto zero) {
    using T = decltype(zero);
    using M = Math<T>;
    auto* parts = context.scratch<SpanMoments<M>>(int64_t{input.channels} * input.spans(kTilePixels<T>));
    launch(context, measure_kernel<T>, tiles_of<T>(input), kThreads, sizeof(ColumnSums<M>), input, parts);
    launch(context, fold_batch_kernel<M>, blocks_for(input.channels, kWarps), kThreads, 0, p.stage, parts);
  });
}

void run(const Forward& p, Context& context) {
  dispatch_floating(p.stage.input.dtype, [&](auto zero) {
    using T = decltype(zero);
    const int64_t blocks =
        int64_t{p.stage.input.spans(kTilePixels<T>)} * p.stage.heads * ceil_div(p.stage.outputs, kColumns);
    launch(context, forward_kernel<T>, blocks_for(blocks, 1), kThreads, sizeof(Operands<Math<T>, kTall<T>>), p);
  });
}

}  // namespace fastdet::dilated_chain
