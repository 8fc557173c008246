// A stage's backward on the GPU, which recomputes the activation. It has up to four launches:
//
// 1. The input's gradient. A block owns a tile of pixels and channels, and also writes partial sums for the norms.
// 2. The weights' gradient. A block owns a tile of the weights over one split of the pixels (split-K).
// 3. The reduction of both kinds of partial sums.
// 4. With batch statistics, one more pass that corrects the input's gradient.
//
// A thread keeps a small tile of each product in registers. There are no atomics, and partial sums are added in a fixed
// order, so the result repeats exactly on a given GPU.
#include <algorithm>

#include "dilated_chain/pass_cuda.h"
#include "dilated_chain/product_cuda.h"

namespace fastdet::dilated_chain {
namespace {

template <class M>
struct Partials {
  int spans, splits, width;  // the last is the channels, in whole quads
  Pack<M, 2>* norms;         // [spans, heads, channels]: what NormSums holds
  M* weights;                // [splits, heads, outputs, width]
  M* correction;             // [3, channels]
};

// The input's gradient has blocks of four warps, two down a tile and two across. A thread holds three quads of
// channels, every other one, in every 16th pixel of its warp.
constexpr int kInputThreads = 128, kThreadRows = 16;
template <class M>
constexpr int kOwnPixels = sizeof(M) == 4 ? 4 : 1;
template <class M>
constexpr int kTilePixels = 2 * kOwnPixels<M> * kThreadRows;

// One step of the input's gradient: 48 outputs of one head.
template <class M>
struct InputOperands {
  Quad<M> grad[kQuads][kTilePixels<M> + 2];  // the spare quads spread a row's stores over the banks
  Quad<M> weights[kColumns][kQuads];
  Quad<M> norm[3][kQuads];

  // Every thread reads the gradient. Three warps read the weights, and the fourth the norm.
  __device__ __forceinline__ void fill(const Backward& p, const Span& span, int first, int head, int output) {
    constexpr int kLines = kTilePixels<M> / kWarpSize, kWeightLines = 6, kWeightReaders = 3 * kWarpSize;
    const Stage& stage = p.stage;
    const unsigned thread = threadIdx.x;
    const int pixel = thread / 4, quad = thread % 4, left = stage.outputs - output;
    const M* source = static_cast<const M*>(p.grad_output) + (output + 4 * quad) +
                      (int64_t{head} * stage.input.pixels() + span.first + pixel) * stage.outputs;
    const int lines = (span.count - pixel + kWarpSize - 1) >> 5;
    Patch<M, kLines> g[3];
    for_each<3, 1>([&](int q, int) {
      g[q].fetch(source + 16 * q, output_rows(stage, kWarpSize), lines, left - 4 * quad - 16 * q);
    });

    const int row = thread / kQuads * kWeightLines, column = thread % kQuads, channel = first + 4 * column;
    const int channels = stage.input.channels - channel;
    Patch<M, kWeightLines> w{};
    if (thread < kWeightReaders) {
      const Rows rows = weight_rows(stage, head);
      w.fetch(weights_of<M>(stage, head) + ((output + row) * rows.stride + channel), rows, left - row, channels);
    } else if (thread < kWeightReaders + kQuads) {
      w.fetch(norm_of<M>(stage, head) + channel, norm_rows(stage, head), 3, channels);
    }

    __syncthreads();
    for_each<3, kLines>([&](int q, int line) { grad[quad + 4 * q][pixel + line * kWarpSize] = g[q].at[line]; });
    if (thread < kWeightReaders) {
      for_each<kWeightLines, 1>([&](int line, int) { weights[row + line][column] = w.at[line]; });
    } else if (thread < kWeightReaders + kQuads) {
      for_each<3, 1>([&](int line, int) { norm[line][column] = w.at[line]; });
    }
    __syncthreads();
  }

  // Four reads of shared memory feed 48 multiply-adds. `depth` is rounded up to a dozen.
  __device__ __forceinline__ void multiply(Slot slot, int depth, Patch<M, kOwnPixels<M>> (&sums)[3]) const {
    constexpr int kDozen = 12;
#pragma unroll 1
    for (int first = 0; first < depth; first += kDozen) {
      const auto* left = &grad[static_cast<unsigned>(first) / 4];
      const auto* right = &weights[first];
      Quad<M> a[2][kOwnPixels<M>], b[2][3];
      const auto read = [&](int d) {
        if (d % 4 == 0)
          for_each<kOwnPixels<M>, 1>([&](int r, int) { a[d / 4 % 2][r] = left[d / 4][slot.row + r * kThreadRows]; });
        for_each<3, 1>([&](int q, int) { b[d % 2][q] = right[d][slot.quad + 2 * q]; });
      };
      read(0);
#pragma unroll
      for (int d = 0; d < kDozen; ++d) {
        if (d + 1 < kDozen) read(d + 1);
        for_each<kOwnPixels<M>, kQuads>([&](int r, int c) {
          M& sum = sums[c / 4].at[r][c % 4];
          sum = fma(a[d / 4 % 2][r][d % 4], b[d % 2][c / 4][c % 4], sum);
        });
      }
    }
  }
};

// Takes a head's gradient back through its ReLU and norm. `sums` gets each channel's NormSums.
template <class T, int Lines, class M>
__device__ __forceinline__ void pass_back(const Affine<M>& norm, const Patch<T, Lines>& x, Patch<M, Lines> passed,
                                          Patch<M, Lines>& grad_x, M (&sums)[8]) {
  Patch<M, Lines> distance, normed;
  for_each<Lines, 4>([&](int r, int i) { distance.at[r][i] = x(r, i) - norm.mean[i]; });
  for_each<Lines, 4>([&](int r, int i) { normed.at[r][i] = fma(distance(r, i), norm.scale[i], norm.shift[i]); });
  bool closed[Lines][4];
  for_each<Lines, 4>([&](int r, int i) { closed[r][i] = normed(r, i) <= 0; });
  for_each<Lines, 4>([&](int r, int i) { passed.at[r][i] = closed[r][i] ? 0 : passed(r, i); });
  for_each<Lines, 4>([&](int r, int i) {
    sums[2 * i] += passed(r, i);
    sums[2 * i + 1] = fma(passed(r, i), distance(r, i), sums[2 * i + 1]);
    grad_x.at[r][i] = fma(passed(r, i), norm.scale[i], grad_x(r, i));
  });
}

// A block owns a tile of the input, and keeps it and its gradient in registers over all heads. With a head's own
// product that is three values a position, which limits a thread to 4 × 12 of them. That small tile loads three times
// the sectors per multiply-add of product_cuda.h's, and reaches 33% of a simulated GTX 1080's peak. Steps of 16
// outputs, fetched during the product before them, reached 30%.
template <class T, bool ChannelsLast, class M = Math<T>>
__global__ void __launch_bounds__(kInputThreads, 2)
    input_gradient_kernel(const Backward p, const Partials<M> partials) {
  constexpr int kOwn = kOwnPixels<M>;
  auto& shared = shared_memory<InputOperands<M>>();
  const Stage& stage = p.stage;
  const Map& map = stage.input;
  const unsigned blocks = ceil_div(map.channels, kColumns), index = blockIdx.x / blocks;
  const int first = (blockIdx.x - index * blocks) * kColumns;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const Span span = map.span(index, kTilePixels<M>);

  const Slot slot{warp / 2 * kOwn * kThreadRows + lane / 2, warp % 2 * 6 + lane % 2};
  const int channel = first + 4 * slot.quad, lines = (span.count - slot.row + kThreadRows - 1) >> 4;
  const auto strides = pixels_of<ChannelsLast>(map, kThreadRows);
  const int64_t corner = span.offset + offset_in<ChannelsLast>(map, slot.row, channel);
  const int64_t apart = offset_in<ChannelsLast>(map, 0, 8);
  const auto at = [&](void* data, int q) { return static_cast<T*>(data) + corner + q * apart; };
  shared.fill(p, span, first, 0, 0);  // ahead of the tile, which is not needed until its product is done
  Patch<T, kOwn> x[3], stored[3] = {};
  Patch<M, kOwn> grad_x[3];
  for_each<3, 1>([&](int q, int) {
    x[q].fetch(at(map.data, q), strides, lines, map.channels - channel - 8 * q);
    if (p.add) stored[q].fetch(at(p.grad_input, q), strides, lines, map.channels - channel - 8 * q);
  });
  for_each<3 * kOwn, 4>([&](int n, int i) { grad_x[n / kOwn].at[n % kOwn][i] = stored[n / kOwn](n % kOwn, i); });

  // Each row of warps has sums of its own. After the halvings, a lane holds three of them.
  M* norms =
      reinterpret_cast<M*>(partials.norms + int64_t{2 * index + warp / 2} * stage.heads * map.channels + channel);
  for (int head = 0; head < stage.heads; ++head, norms += 2 * map.channels) {
    Patch<M, kOwn> grad_active[3] = {};
    for (int output = 0;;) {
      shared.multiply(slot, min(kColumns, stage.outputs - output), grad_active);
      if ((output += kColumns) >= stage.outputs) break;
      shared.fill(p, span, first, head, output);
    }
    M sums[3][8] = {};
    for_each<3, 1>([&](int q, int) {
      const auto row = [&](Row row) { return shared.norm[row][slot.quad + 2 * q]; };
      pass_back(Affine<M>{row(kMean), row(kScale), row(kShift)}, x[q], grad_active[q], grad_x[q], sums[q]);
    });
    for_each<3, 1>([&](int q, int) { halve<8>(sums[q], 8); });
    for_each<3, 1>([&](int q, int) { halve<4>(sums[q], 4); });
    for_each<3, 1>([&](int q, int) { halve<2>(sums[q], 2); });
    for_each<3, 1>([&](int q, int) { sums[q][0] += __shfl_xor_sync(kFullWarp, sums[q][0], 16); });
    for_each<3, 1>([&](int q, int) {
      if (lane < 16 && channel + 8 * q + lane / 4 < map.channels) norms[16 * q + lane / 2] = sums[q][0];
    });
    if (head + 1 < stage.heads) shared.fill(p, span, first, head + 1, 0);
  }
  for_each<3, 1>([&](int q, int) {
    for_each<kOwn, 4>([&](int r, int i) { stored[q].at[r][i] = static_cast<T>(grad_x[q](r, i)); });
    stored[q].put(at(p.grad_input, q), strides, lines, map.channels - channel - 8 * q);
  });
}

// A block owns a tile of channels and three jobs (product_cuda.h), over one split of the pixels.
template <class T, bool ChannelsLast, class M = Math<T>>
__global__ void __launch_bounds__(kProductThreads, kProductBlocks<T>)
    weight_gradient_kernel(const Backward p, const Partials<M> partials) {
  // A reader has a quad of channels of a few pixels, or in NCHW a few quads of one pixel.
  constexpr int kRows = kProductRows<M>, kEach = kRows / kWarpSize;
  constexpr int kPixels = ChannelsLast ? kEach : 1, kOwnQuads = kEach / kPixels;
  auto& shared = shared_memory<JobOperands<M, kRows>[kJobs]>();
  const Stage& stage = p.stage;
  const Map& map = stage.input;
  const Job job(stage);
  const int first = blockIdx.x * kRows, channels = map.channels - first, split = blockIdx.z;
  for (int index = job.thread; index < shared->norm.kValues; index += kJobThreads) {
    const M* norm = norm_of<M>(stage, job.head) + first;
    shared[job.index].norm.keep(index, shared->norm.fetch(norm, stage.state.normed, channels, index));
  }

  const int spans = map.spans(kProductDepth), each = spans / partials.splits, longer = spans % partials.splits;
  const int steps = each + (split < longer);
  const Span start = map.span(split * each + min(split, longer), kProductDepth);
  const unsigned thread = threadIdx.x;
  const int pixel = ChannelsLast ? thread / (kRows / 4) * kPixels : thread % kProductDepth;
  const int quad = ChannelsLast ? thread % (kRows / 4) : thread / kProductDepth * kOwnQuads;
  const int grad_pixel = job.thread / 4, grad_quad = thread % 4;
  const T* input =
      static_cast<const T*>(map.data) + start.offset + offset_in<ChannelsLast>(map, pixel, first + 4 * quad);
  const M* grad = static_cast<const M*>(p.grad_output) + job.first + 4 * grad_quad +
                  (int64_t{job.head} * map.pixels() + start.first + grad_pixel) * stage.outputs;
  const bool works = job.outputs > 0 && job.thread / kWarpSize * (kRows / 2) < channels;

  Product<M> product;
  for (int step = 0, left = map.plane - start.first % map.plane;; ++step) {  // `left` in this run
    Patch<T, kPixels, 4 * kOwnQuads> x;
    Patch<M, 1> g[3];
    if (step < steps) {
      if (thread < kInputReaders) x.fetch(input, pixels_of<ChannelsLast>(map, 1), left - pixel, channels - 4 * quad);
      for_each<3, 1>([&](int q, int) {
        g[q].fetch(grad + 16 * q, output_rows(stage), left - grad_pixel, job.outputs - 4 * grad_quad - 16 * q);
      });
      const int taken = ChannelsLast ? kProductDepth : min(left, kProductDepth);
      input += offset_in<ChannelsLast>(map, taken, 0), grad += taken * stage.outputs, left -= taken;
      if (!ChannelsLast && left == 0) input += offset_in<ChannelsLast>(map, 0, map.channels - 1), left = map.plane;
    }
    if (step > 0 && works) product.add(shared[job.index]);
    if (step == steps) break;

    __syncthreads();
    for_each<3, 1>([&](int q, int) { shared[job.index].right[grad_pixel][grad_quad + 4 * q] = g[q].at[0]; });
    if (thread < kInputReaders) {
      for_each<kJobs, kOwnQuads>([&](int j, int q) {
        const Patch<M, kPixels> active = shared[j].norm[quad + q].activate(x, 4 * q);
        for_each<kPixels, 1>([&](int r, int) { shared[j].left[pixel + r][quad + q] = active.at[r]; });
      });
    }
    __syncthreads();
  }

  const int64_t row = (int64_t{split} * stage.heads + job.head) * stage.outputs + job.first;
  M* target = partials.weights + row * partials.width + first;
  for_each<Product<M>::kOwn, 3>([&](int n, int q) {
    const int channel = product.row(4 * n), output = product.column(q);
    for_each<4, 1>([&](int i, int) {
      const auto sum = [&](int r) { return product.sums[4 * n + r][q][i]; };
      if (channel < channels && output + i < job.outputs)
        store_pack(target + ((output + i) * partials.width + channel), Quad<M>{{sum(0), sum(1), sum(2), sum(3)}});
    });
  });
}

template <class M>
__device__ __forceinline__ void finish_channels(const Backward& p, const Partials<M>& partials) {
  SpanSums* shared = &shared_memory<SpanSums>();  // one for each head
  const int heads = p.stage.heads, channels = p.stage.input.channels, channel = min(SpanSums::channel(), channels - 1);
  for (int head = 0; head < heads; ++head) {
    Pack<double, 2> sums{};
#pragma unroll 4
    for (int span = SpanSums::split(); span < partials.spans; span += SpanSums::kSplits) {
      const Pack<M, 2> part = partials.norms[(int64_t{span} * heads + head) * channels + channel];
      sums[0] += part[0], sums[1] += part[1];
    }
    shared[head].keep(sums);
  }
  __syncthreads();
  if (SpanSums::split() > 0 || SpanSums::channel() >= channels) return;
  finish_norms(p, channel, partials.correction, [&](int head) {
    const Pack<double, 2> total = shared[head].total();
    return NormSums{total[0], total[1]};
  });
}

// The first `norm_blocks` blocks finish the norms. The others give each quad of weights a thread.
template <class M>
__global__ void __launch_bounds__(SpanSums::kThreads)
    finish_kernel(const Backward p, const Partials<M> partials, unsigned norm_blocks) {
  if (blockIdx.x < norm_blocks) return finish_channels(p, partials);
  const Stage& stage = p.stage;
  const unsigned count = stage.heads * stage.outputs * partials.width;
  const unsigned index = ((blockIdx.x - norm_blocks) * SpanSums::kThreads + threadIdx.x) * 4;
  if (index >= count) return;
  const M* part = partials.weights + index;
  Patch<M, 1> total{};
#pragma unroll 8
  for (int split = 0; split < partials.splits; ++split, part += count) {
    const Quad<M> values = load_pack<4>(part);
    for_each<4, 1>([&](int i, int) { total.at[0][i] += values[i]; });
  }
  const int row = index / partials.width, channel = index - row * partials.width, head = row / stage.outputs;
  const Rows rows = weight_rows(stage, head);
  M* target = static_cast<M*>(p.grad_parameters) + stage.head[head].weight;
  total.put(target + ((row - head * stage.outputs) * rows.stride + channel), rows, 1, stage.input.channels - channel);
}

// One block per tile: two values in and one out.
template <class T, bool ChannelsLast, class M = Math<T>>
__global__ void __launch_bounds__(kPassThreads)
    correct_kernel(const Map map, void* grad_input, const M* __restrict__ correction) {
  using Tile = Pass<T, ChannelsLast>;
  const Tile tile(map);
  const auto strides = pixels_of<ChannelsLast>(map, Tile::kApart);
  T* target = static_cast<T*>(grad_input) + tile.offset;
  Patch<T, Tile::kLines> x, grad;
  x.fetch(static_cast<const T*>(map.data) + tile.offset, strides, tile.lines, tile.channels);
  grad.fetch(target, strides, tile.lines, tile.channels);
  Affine<M> term;
  term.fetch(correction + tile.first + 4 * tile.slot.quad, Rows{map.channels, map.channels % 4 == 0}, tile.channels);
  for_each<Tile::kLines, 4>([&](int r, int i) { grad.at[r][i] = static_cast<T>(grad(r, i) + term(x(r, i), i)); });
  grad.put(target, strides, tile.lines, tile.channels);
}

template <class T, bool ChannelsLast>
void backward(const Backward& p, Context& context) {
  using M = Math<T>;
  const Map& map = p.stage.input;
  const int heads = p.stage.heads, spans = 2 * map.spans(kTilePixels<M>);
  const int width = round_up(map.channels, 4);
  const int64_t columns = int64_t{heads} * map.channels, weights = int64_t{heads} * p.stage.outputs * width;
  const int blocks = ceil_div(map.channels, kProductRows<M>), jobs = ceil_div(jobs_of(p.stage), kJobs);
  // Three waves of blocks even out the multiprocessors' loads. A split has at least 8 steps, to repay its sum.
  const int waves = 3 * kProductBlocks<T> * context.multiprocessors;
  const int splits = std::max(1, std::min(waves / (blocks * jobs), map.spans(kProductDepth) / 8));
  const Partials<M> partials{spans,
                             splits,
                             width,
                             context.scratch<Pack<M, 2>>(columns * spans),
                             context.scratch<M>(splits * weights),
                             context.scratch<M>(3 * map.channels)};
  const unsigned tiles = blocks_for(int64_t{spans / 2} * ceil_div(map.channels, kColumns), 1);
  const unsigned norm_blocks = blocks_for(map.channels, SpanSums::kChannels);
  launch(context, input_gradient_kernel<T, ChannelsLast>, tiles, kInputThreads, sizeof(InputOperands<M>), p, partials);
  launch(context, weight_gradient_kernel<T, ChannelsLast>, dim3(blocks, jobs, splits), kProductThreads,
         sizeof(JobOperands<M, kProductRows<M>>[kJobs]), p, partials);
  launch(context, finish_kernel<M>, norm_blocks + blocks_for(weights, 4 * SpanSums::kThreads), SpanSums::kThreads,
         heads * sizeof(SpanSums), p, partials, norm_blocks);
  if (!p.stage.uses_batch()) return;
  launch(context, correct_kernel<T, ChannelsLast>, Pass<T, ChannelsLast>::blocks(map), kPassThreads, 0, map,
         p.grad_input, partials.correction);
}

}  // namespace

void run(const Backward& p, Context& context) {
  dispatch_map(p.stage.input, [&](auto zero, auto channels_last) {
    backward<decltype(zero), decltype(channels_last)::value>(p, context);
  });
}

}  // namespace fastdet::dilated_chain
