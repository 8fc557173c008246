// A stage's backward on the CPU. A task owns a block of channels over one split of the pixels (split-K). For each tile
// and head it recomputes the activation, and makes both products while the tile is in cache: the gradient of the input,
// and its partial sum of the weights' gradient. The splits depend on the shape alone and are added in order, so no sum
// depends on the threads.
#include "dilated_chain/tile_cpu.h"

namespace fastdet::dilated_chain {
namespace {

constexpr int kTasks = 64;  // enough for a large machine; each split costs one copy of the weights

template <class M>
struct Workspace {
  Tile<M> x, grad_x;
  M active[kTilePixels][kPanel<M>];
};

// The partial sums, one set for each split of the pixels.
template <class M>
struct Partials {
  int splits, heads;
  int64_t panels, outputs;  // the latter padded to whole strips
  M* weights;               // [splits, heads, panels, outputs, kPanel]
  NormSums* norms;          // [splits, heads, panels, kPanel]

  int64_t index(int split, int head, int channel) const {
    return (split * heads + head) * panels + channel / kPanel<M>;
  }
  M* weights_at(int split, int head, int channel) const {
    return weights + index(split, head, channel) * outputs * kPanel<M>;
  }
  NormSums* norms_at(int split, int head, int channel) const {
    return norms + index(split, head, channel) * kPanel<M> + channel % kPanel<M>;
  }
};

// A span's rows of one head's gradient in whole strips both ways: `grad` itself, or else a copy padded with zeros.
template <class M>
const M* whole_strips(const M* grad, int pixels, int outputs, int stride, M* padded) {
  if (stride == outputs && pixels % kStrip == 0) return grad;
  std::fill_n(padded, round_up(pixels, kStrip) * stride, M{0});
  for (int p = 0; p < pixels; ++p) std::copy_n(grad + p * outputs, outputs, padded + p * stride);
  return padded;
}

// Takes grad × weights back through the ReLU and the norm, for the panel that starts at the tile's channel `first`.
template <class M>
[[gnu::noinline]] void input_panel(const Stage& stage, int head, const Window& window, int first, const M* grad,
                                   int stride, const M* weights, Workspace<M>& work, NormSums* totals) {
  const int pixels = window.span.count, outputs = stage.outputs;
  for (int p = 0; p < pixels; p += kStrip) {
    Vec<M> sums[kStrip][kVectors] = {};
    simd::multiply_tile(grad + p * stride, stride, 1, weights, kPanel<M>, outputs, sums);
#pragma GCC unroll 24
    for (int i = 0; i < kStrip * kVectors; ++i) {
      simd::store(&work.active[p + i / kVectors][i % kVectors * lanes<M>], sums[i / kVectors][i % kVectors]);
    }
  }
  for (int lane = 0; lane < kPanel<M>; lane += lanes<M>) {
    const int c = first + lane;
    const Affine<M> norm(stage, head, window.first + c);
    Vec<M> plain{}, centred{};
    for (int p = 0; p < pixels; ++p) {
      const Vec<M> x = simd::load(&work.x.at[p][c]), normed = norm(x);
      const Vec<M> passed = normed <= 0 ? Vec<M>{} : simd::load(&work.active[p][lane]);
      plain += passed;
      centred = simd::fma(passed, x - norm.mean, centred);
      simd::store(&work.grad_x.at[p][c], simd::fma(passed, norm.scale, simd::load(&work.grad_x.at[p][c])));
      simd::store(&work.active[p][lane], relu(normed));
    }
    for (int i = 0; i < lanes<M>; ++i) totals[lane + i].plain += plain[i], totals[lane + i].centred += centred[i];
  }
}

// totals [outputs, kPanel] += gradᵀ × active
template <class M>
[[gnu::noinline]] void weight_panel(const M* grad, int pixels, int outputs, const M* active, M* totals) {
  for (int k = 0; k < outputs; k += kStrip) {
    add_product(grad + k, 1, outputs, active, kPanel<M>, pixels, totals + k * kPanel<M>);
  }
}

template <class M>
void backward_tile(const Backward& p, const Window& window, const Window& next, const M* weights,
                   const Partials<M>& partials, int split, Workspace<M>& work, M* padded) {
  const Stage& stage = p.stage;
  const int pixels = window.span.count, stride = partials.outputs,
            steps = stage.heads * ceil_div(window.channels, kPanel<M>);
  load_tile(stage.input, stage.input.data, window, work.x);
  if (p.add) {
    load_tile(stage.input, p.grad_input, window, work.grad_x);
  } else {
    work.grad_x = {};
  }
  for (int head = 0, step = 0; head < stage.heads; ++head) {
    const int64_t row = int64_t{head} * stage.input.pixels() + window.span.first;
    const M* grad =
        whole_strips(static_cast<const M*>(p.grad_output) + row * stage.outputs, pixels, stage.outputs, stride, padded);
    for (int first = 0; first < window.channels; first += kPanel<M>, ++step) {
      const int channel = window.first + first;
      const M* panel = weights + partials.index(0, head, channel) * stage.outputs * kPanel<M>;
      prefetch_tile<M>(stage.input, stage.input.data, next, step, steps);
      input_panel(stage, head, window, first, grad, stride, panel, work, partials.norms_at(split, head, channel));
      prefetch_tile<M>(stage.input, p.grad_input, next, step, steps);
      weight_panel(grad, pixels, stride, work.active[0], partials.weights_at(split, head, channel));
    }
  }
  store_tile(stage.input, p.grad_input, window, work.grad_x);
}

// Adds up the splits for the panel that starts at `channel`.
template <class M>
void finish_panel(const Backward& p, const Partials<M>& partials, int channel, M* correction) {
  const int count = std::min(kPanel<M>, p.stage.input.channels - channel);
  for (int head = 0; head < p.stage.heads; ++head) {
    M* totals = partials.weights_at(0, head, channel);
    for (int split = 1; split < partials.splits; ++split) {
      const M* part = partials.weights_at(split, head, channel);
      for (int i = 0; i < p.stage.outputs * kPanel<M>; ++i) totals[i] += part[i];
    }
    M* grad = static_cast<M*>(p.grad_parameters) + p.stage.head[head].weight + channel;
    for (int k = 0; k < p.stage.outputs; ++k) {
      std::copy_n(totals + k * kPanel<M>, count, grad + k * p.stage.head[head].weight_stride);
    }
  }
  for (int c = channel; c < channel + count; ++c) {
    finish_norms(p, c, correction, [&](int head) {
      NormSums sums{};
      for (int split = 0; split < partials.splits; ++split) {
        const NormSums& part = *partials.norms_at(split, head, c);
        sums.plain += part.plain, sums.centred += part.centred;
      }
      return sums;
    });
  }
}

template <class M>
void correct(const Backward& p, const M* correction, Workspace<M>* workspaces) {
  const Map& input = p.stage.input;
  parallel_tasks(input.spans(kTilePixels), thread_count(), [&](int64_t span, int worker) {
    Workspace<M>& work = workspaces[worker];
    for (int block = 0; block < blocks_of(input); ++block) {
      const Window window = window_of(input, span, block);
      load_tile(input, input.data, window, work.x);
      load_tile(input, p.grad_input, window, work.grad_x);
      for (int c = 0; c < window.channels; c += lanes<M>) {
        const Affine<M> term(correction, input.channels, window.first + c, input.channels);
        for (int i = 0; i < window.span.count; ++i) {
          simd::store(&work.grad_x.at[i][c], simd::load(&work.grad_x.at[i][c]) + term(simd::load(&work.x.at[i][c])));
        }
      }
      store_tile(input, p.grad_input, window, work.grad_x);
    }
  });
}

template <class M>
Partials<M> zero_partials(const Stage& stage, Context& context) {
  const int splits = std::min(ceil_div(stage.input.spans(kTilePixels), 2), ceil_div(kTasks, blocks_of(stage.input)));
  const int64_t panels = ceil_div(stage.input.channels, kPanel<M>), outputs = round_up(stage.outputs, kStrip);
  const int64_t columns = splits * stage.heads * panels * kPanel<M>;
  const Partials<M> partials{
      splits, stage.heads, panels, outputs, context.scratch<M>(columns * outputs), context.scratch<NormSums>(columns)};
  parallel_for(columns, 4096, [&](int64_t begin, int64_t end) {
    std::fill(partials.weights + begin * outputs, partials.weights + end * outputs, M{0});
    std::fill(partials.norms + begin, partials.norms + end, NormSums{});
  });
  return partials;
}

template <class M>
void backward(const Backward& p, Context& context) {
  const Map& input = p.stage.input;
  const M* weights = pack_weights<M>(p.stage, false, context);
  const Partials<M> partials = zero_partials<M>(p.stage, context);
  auto* workspaces = context.scratch<Workspace<M>>(thread_count());
  const int64_t spans = input.spans(kTilePixels), blocks = blocks_of(input), padded = kTilePixels * partials.outputs;
  M* grads = context.scratch<M>(thread_count() * padded);
  parallel_tasks(partials.splits * blocks, thread_count(), [&](int64_t task, int worker) {
    const int split = task / blocks, block = task % blocks, end = spans * (split + 1) / partials.splits;
    for (int span = spans * split / partials.splits; span < end; ++span) {
      const Window window = window_of(input, span, block), next = window_of(input, std::min(span + 1, end - 1), block);
      backward_tile(p, window, next, weights, partials, split, workspaces[worker], grads + worker * padded);
    }
  });
  M* correction = context.scratch<M>(3 * input.channels);
  parallel_for(partials.panels, 1, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) finish_panel(p, partials, panel * kPanel<M>, correction);
  });
  if (p.stage.uses_batch()) correct(p, correction, workspaces);
}

}  // namespace

void run(const Backward& p, Context& context) {
  dispatch_math(p.stage.state.math, [&]<class M>(M) { backward<M>(p, context); });
}

}  // namespace fastdet::dilated_chain
