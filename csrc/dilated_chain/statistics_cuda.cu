// The table of folded norms, from the running statistics or from the batch's.
#include <algorithm>

#include "dilated_chain/tile_cuda.h"

namespace fastdet::dilated_chain {
namespace {

// A span is up to this many tiles. More would cost digits when its pivot is an outlier.
constexpr int kSpanTiles = 4;

template <class M>
__global__ void fold_running_kernel(const FoldRunning p) {
  const Norm norm = p.norm[blockIdx.y];
  const int channel = blockIdx.x * kTileThreads + threadIdx.x;
  if (channel < norm.channels) fold_running<M>(p, norm, channel);
}

template <class M>
struct MeasureShared {
  ColumnSums<M> columns;
  M pivots[kColumns];
};

// A block owns 48 channels of a span. `parts` [spans, channels] gets a SpanMoments and the span's length.
template <class T, bool ChannelsLast, class M = Math<T>>
__global__ void __launch_bounds__(kTileThreads)
    measure_kernel(const Map map, int span_pixels, Quad<M>* __restrict__ parts) {
  const Place<ChannelsLast> place(map, span_pixels);
  const T* input = static_cast<const T*>(map.data) + place.offset;
  const auto strides = pixels_of<ChannelsLast>(map, kThreadRows);
  Patch<T, 1> pivot;
  pivot.fetch(input - offset_in<ChannelsLast>(map, place.slot.row, 0), strides, 1, place.channels);
  Quad<M> sum{}, squares{};
  for (int left = place.pixels; left > 0; left -= kTilePixels<T>) {
    Patch<T, kTall<T>> x;
    x.fetch(input, strides, lines_in(left), place.channels);
    input += offset_in<ChannelsLast>(map, kTilePixels<T>, 0);
    for_each<kTall<T>, 4>([&](int r, int i) {
      if (r * kThreadRows >= left) return;
      const M distance = x(r, i) - pivot(0, i);
      sum[i] += distance;
      squares[i] = fma(distance, distance, squares[i]);
    });
  }
  auto& shared = shared_memory<MeasureShared<M>>();
  if (place.slot.row == 0) for_each<4, 1>([&](int i, int) { shared.pivots[4 * place.slot.quad + i] = pivot(0, i); });
  const Pack<M, 2> sums = shared.columns.add(place.slot, sum, squares);
  const int column = threadIdx.x, channel = place.first + column;
  if (column >= kColumns || channel >= map.channels) return;
  parts[int64_t{place.index} * map.channels + channel] = {
      {shared.pivots[column], sums[0], sums[1], static_cast<M>(place.span.count)}};
}

template <class M>
__global__ void __launch_bounds__(SpanSums::kThreads)
    fold_batch_kernel(const Stage stage, int spans, const Quad<M>* __restrict__ parts) {
  auto& shared = shared_memory<SpanSums>();
  const int channels = stage.input.channels, channel = min(shared.channel(), channels - 1);
  Moments moments{parts[channel][0]};
#pragma unroll 4
  for (int span = shared.share(); span < spans; span += SpanSums::kShares) {
    const Quad<M> part = parts[int64_t{span} * channels + channel];
    moments.add(SpanMoments<M>{part[0], part[1], part[2]}, part[3]);
  }
  shared.keep({{moments.sum, moments.squares}});
  __syncthreads();
  if (shared.share() > 0 || shared.channel() >= channels) return;
  const Pack<double, 2> total = shared.total();
  fold_batch<M>(stage, channel, {moments.pivot, total[0], total[1]});
}

}  // namespace

void run(const FoldRunning& p, Context& context) {
  int widest = 0;
  for (int n = 0; n < p.norms; ++n) widest = std::max(widest, p.norm[n].channels);
  dispatch_math(p.state.math, [&](auto zero) {
    launch(context, fold_running_kernel<decltype(zero)>, dim3(blocks_for(widest, kTileThreads), p.norms), kTileThreads,
           0, p);
  });
}

void run(const FoldBatch& p, Context& context) {
  const Map& map = p.stage.input;
  dispatch_map(map, [&](auto zero, auto channels_last) {
    using T = decltype(zero);
    using M = Math<T>;
    // Longer spans leave less to fold, as long as each multiprocessor still gets a dozen blocks.
    const int tiles = std::clamp<int>(tiles_of(map, kTilePixels<T>) / (12 * context.multiprocessors), 1, kSpanTiles);
    const int span_pixels = tiles * kTilePixels<T>, spans = map.spans(span_pixels);
    auto* parts = context.scratch<Quad<M>>(int64_t{spans} * map.channels);
    launch(context, measure_kernel<T, decltype(channels_last)::value>, tiles_of(map, span_pixels), kTileThreads,
           sizeof(MeasureShared<M>), map, span_pixels, parts);
    launch(context, fold_batch_kernel<M>, blocks_for(map.channels, SpanSums::kChannels), SpanSums::kThreads,
           sizeof(SpanSums), p.stage, spans, parts);
  });
}

}  // namespace fastdet::dilated_chain
