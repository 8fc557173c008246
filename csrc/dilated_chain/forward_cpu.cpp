// A stage's forward on the CPU. A task owns a span of pixels, so each output has one writer. It reads each tile of the
// input once, and every head normalises and multiplies it while it is in cache. Bound by arithmetic.
#include "dilated_chain/tile_cpu.h"

namespace fastdet::dilated_chain {
namespace {

template <class M>
void measure_tile(const Tile<M>& x, const Window& window, SpanMoments<M>* moments) {
  for (int c = 0; c < window.channels; c += lanes<M>) {
    const Vec<M> pivot = simd::load(&x.at[0][c]);
    Vec<M> sum{}, squares{};
    for (int p = 1; p < window.span.count; ++p) {
      const Vec<M> distance = simd::load(&x.at[p][c]) - pivot;
      sum += distance;
      squares = simd::fma(distance, distance, squares);
    }
    for (int i = 0; i < std::min(lanes<M>, window.channels - c); ++i) moments[c + i] = {pivot[i], sum[i], squares[i]};
  }
}

template <class M>
void measure(const Stage& stage, Context& context) {
  const Map& input = stage.input;
  const int64_t spans = input.spans(kTilePixels), channels = input.channels;
  auto* parts = context.scratch<SpanMoments<M>>(spans * channels);
  Tile<M>* tiles = context.scratch<Tile<M>>(thread_count());
  parallel_tasks(spans, thread_count(), [&](int64_t span, int worker) {
    for (int block = 0; block < blocks_of(input); ++block) {
      const Window window = window_of(input, span, block);
      load_tile(input, input.data, window, tiles[worker]);
      measure_tile(tiles[worker], window, parts + span * channels + window.first);
    }
  });
  parallel_for(blocks_of(input), 1, [&](int64_t begin, int64_t end) {
    for (int block = begin; block < end; ++block) {
      const Window head = window_of(input, 0, block);
      Moments moments[kTileChannels];
      for (int c = 0; c < head.channels; ++c) moments[c].pivot = parts[head.first + c].pivot;
      for (int span = 0; span < spans; ++span) {
        const int count = input.span(span, kTilePixels).count;
        for (int c = 0; c < head.channels; ++c) moments[c].add(parts[span * channels + head.first + c], count);
      }
      for (int c = 0; c < head.channels; ++c) fold_batch<M>(stage, head.first + c, moments[c]);
    }
  });
}

template <class M>
void activate(const Stage& stage, int head, const Window& window, const Tile<M>& x, Tile<M>& active) {
  const int pixels = round_up(window.span.count, kStrip);
  for (int c = 0; c < window.channels; c += lanes<M>) {
    const Affine<M> norm(stage, head, window.first + c);
    for (int p = 0; p < pixels; ++p) simd::store(&active.at[p][c], relu(norm(simd::load(&x.at[p][c]))));
  }
}

// totals [pixels, kPanel] += active × one panel of weights
template <class M>
[[gnu::noinline]] void multiply_panel(const Tile<M>& active, const Window& window, const M* panel, M* totals) {
  const int pixels = window.span.count, depth = window.channels;
  for (int p = 0; p < pixels; p += kStrip)
    add_product(active.at[p], kTileChannels, 1, panel, kPanel<M>, depth, totals + p * kPanel<M>);
}

// Moves one head's totals [panels, kTilePixels, kPanel] to its rows of the output.
template <class M>
void write_totals(const M* totals, int pixels, int outputs, bool add, M* output) {
  for (int p = 0; p < pixels; ++p, output += outputs) {
    for (int k = 0; k < outputs; k += lanes<M>) {
      const Vec<M> total = simd::load(totals + (k / kPanel<M> * kTilePixels + p) * kPanel<M> + k % kPanel<M>);
      simd::store(output + k, add ? total + simd::load(output + k, outputs - k) : total, outputs - k);
    }
  }
}

template <class M>
void forward(const Forward& p, Context& context) {
  const Stage& stage = p.stage;
  const Map& input = stage.input;
  const M* weights = pack_weights<M>(stage, true, context);
  constexpr int64_t kPanelTotals = kTilePixels * kPanel<M>;
  const int64_t panels = ceil_div(stage.outputs, kPanel<M>), per_worker = stage.heads * panels * kPanelTotals;
  Tile<M>* tiles = context.scratch<Tile<M>>(2 * thread_count());
  M* all_totals = context.scratch<M>(thread_count() * per_worker);
  parallel_tasks(input.spans(kTilePixels), thread_count(), [&](int64_t index, int worker) {
    Tile<M>&x = tiles[2 * worker], &active = tiles[2 * worker + 1];
    M* totals = all_totals + worker * per_worker;
    std::fill_n(totals, per_worker, M{0});
    for (int block = 0; block < blocks_of(input); ++block) {
      const Window window = window_of(input, index, block);
      const Window next = window_of(input, index, std::min(block + 1, blocks_of(input) - 1));
      load_tile(input, input.data, window, x);
      for (int head = 0; head < stage.heads; ++head) {
        activate(stage, head, window, x, active);
        for (int64_t panel = head * panels; panel < (head + 1) * panels; ++panel) {
          prefetch_tile<M>(input, input.data, next, panel, stage.heads * panels);
          multiply_panel(active, window, weights + (panel * input.channels + window.first) * kPanel<M>,
                         totals + panel * kPanelTotals);
        }
      }
    }
    const Span span = input.span(index, kTilePixels);
    for (int64_t head = 0; head < stage.heads; ++head) {
      M* output = static_cast<M*>(p.output) + (head * input.pixels() + span.first) * stage.outputs;
      write_totals(totals + head * panels * kPanelTotals, span.count, stage.outputs, p.add, output);
    }
  });
}

}  // namespace

void run(const FoldRunning& p, Context&) {
  dispatch_math(p.state.math, [&]<class M>(M) {
    for (int n = 0; n < p.norms; ++n) {
      for (int channel = 0; channel < p.norm[n].channels; ++channel) fold_running<M>(p, p.norm[n], channel);
    }
  });
}

void run(const FoldBatch& p, Context& context) {
  dispatch_math(p.stage.state.math, [&]<class M>(M) { measure<M>(p.stage, context); });
}

void run(const Forward& p, Context& context) {
  dispatch_math(p.stage.state.math, [&]<class M>(M) { forward<M>(p, context); });
}

}  // namespace fastdet::dilated_chain
