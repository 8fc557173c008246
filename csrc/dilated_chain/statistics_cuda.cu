// Fills the table of folded norms on the GPU. From the running statistics, that is one launch with a thread for each
// channel. The batch's statistics take two. In the first, a block measures some channels of one span of pixels. In the
// second, a block adds up all spans of eight channels in double. There are no atomics and the order of the sums is
// fixed, so the result repeats exactly on a given GPU.
#include <algorithm>

#include "dilated_chain/pass_cuda.h"

namespace fastdet::dilated_chain {
namespace {

// A longer span would cost digits when its pivot is an outlier.
constexpr int kMaxSpanPixels = 512;

template <class M>
__global__ void fold_running_kernel(const FoldRunning p) {
  const Norm norm = p.norm[blockIdx.y];
  const int channel = blockIdx.x * kPassThreads + threadIdx.x;
  if (channel < norm.channels) fold_running<M>(p, norm, channel);
}

template <class M>
struct MeasureShared {
  Quad<M> sums[2][kPassThreads + kWarpSize];  // by row and quad, with a spare quad a row
  M pivots[kColumns];
};

// A block owns some channels of a span. `parts` [spans, channels] gets a SpanMoments and the span's length.
// Bound by device memory: a simulated GTX 1080 reads at 95% of a copy's rate in channels_last, and 86% in NCHW. With
// `parts` restricted, the input would go through Pascal's small read-only cache, which limits the loads in flight.
template <class T, bool ChannelsLast, class M = Math<T>>
__global__ void __launch_bounds__(kPassThreads) measure_kernel(const Map map, int span_pixels, Quad<M>* parts) {
  using Tile = Pass<T, ChannelsLast>;
  const Tile tile(map, span_pixels);
  const T* input = static_cast<const T*>(map.data) + tile.offset;
  const auto strides = pixels_of<ChannelsLast>(map, Tile::kApart);
  Patch<T, 1> pivot;
  pivot.fetch(input - offset_in<ChannelsLast>(map, tile.slot.row, 0), strides, 1, tile.channels);
  Quad<M> sum{}, squares{};
#pragma unroll 1
  for (int lines = tile.lines; lines > 0; lines -= Tile::kLines) {
    Patch<T, Tile::kLines> x;
    x.fetch(input, strides, lines, tile.channels);
    input += offset_in<ChannelsLast>(map, Tile::kPixels, 0);
    for_each<Tile::kLines, 4>([&](int r, int i) {
      const M distance = r < lines ? x(r, i) - pivot(0, i) : 0;
      sum[i] += distance;
      squares[i] = fma(distance, distance, squares[i]);
    });
  }

  constexpr int kRow = Tile::kChannels / 4 + 1;
  auto& shared = shared_memory<MeasureShared<M>>();
  const int own = tile.slot.row * kRow + tile.slot.quad;
  shared.sums[0][own] = sum, shared.sums[1][own] = squares;
  if (tile.slot.row == 0) for_each<4, 1>([&](int i, int) { shared.pivots[4 * tile.slot.quad + i] = pivot(0, i); });
  __syncthreads();
  const int column = threadIdx.x, channel = tile.first + column;
  if (column >= Tile::kChannels || channel >= map.channels) return;
  Quad<M> part{{shared.pivots[column], 0, 0, static_cast<M>(tile.span.count)}};
  for_each<Tile::kApart, 2>(
      [&](int row, int i) { part[1 + i] += shared.sums[i][row * kRow + column / 4][column % 4]; });
  parts[int64_t{tile.index} * map.channels + channel] = part;
}

template <class M>
__global__ void __launch_bounds__(SpanSums::kThreads)
    fold_batch_kernel(const Stage stage, int spans, const Quad<M>* __restrict__ parts) {
  auto& shared = shared_memory<SpanSums>();
  const int channels = stage.input.channels, channel = min(shared.channel(), channels - 1);
  Moments moments{parts[channel][0]};
#pragma unroll 4
  for (int span = shared.split(); span < spans; span += SpanSums::kSplits) {
    const Quad<M> part = parts[int64_t{span} * channels + channel];
    moments.add(SpanMoments<M>{part[0], part[1], part[2]}, part[3]);
  }
  shared.keep({{moments.sum, moments.squares}});
  __syncthreads();
  if (shared.split() > 0 || shared.channel() >= channels) return;
  const Pack<double, 2> total = shared.total();
  fold_batch<M>(stage, channel, {moments.pivot, total[0], total[1]});
}

}  // namespace

void run(const FoldRunning& p, Context& context) {
  int widest = 0;
  for (int n = 0; n < p.norms; ++n) widest = std::max(widest, p.norm[n].channels);
  dispatch_math(p.state.math, [&](auto zero) {
    launch(context, fold_running_kernel<decltype(zero)>, dim3(blocks_for(widest, kPassThreads), p.norms), kPassThreads,
           0, p);
  });
}

void run(const FoldBatch& p, Context& context) {
  const Map& map = p.stage.input;
  dispatch_map(map, [&](auto zero, auto channels_last) {
    using T = decltype(zero);
    using M = Math<T>;
    // Longer spans leave less to fold, as long as each multiprocessor still gets two dozen blocks.
    using Tile = Pass<T, decltype(channels_last)::value>;
    const int tiles = Tile::blocks(map) / (24 * context.multiprocessors);
    const int span_pixels = std::clamp(tiles, 1, kMaxSpanPixels / Tile::kPixels) * Tile::kPixels;
    const int spans = map.spans(span_pixels);
    auto* parts = context.scratch<Quad<M>>(int64_t{spans} * map.channels);
    launch(context, measure_kernel<T, decltype(channels_last)::value>, Tile::blocks(map, span_pixels), kPassThreads,
           sizeof(MeasureShared<M>), map, span_pixels, parts);
    launch(context, fold_batch_kernel<M>, blocks_for(map.channels, SpanSums::kChannels), SpanSums::kThreads,
           sizeof(SpanSums), p.stage, spans, parts);
  });
}

}  // namespace fastdet::dilated_chain
