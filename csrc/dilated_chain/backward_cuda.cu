// A stage's backward: the input's gradient, the weights', a sum of their partial results in a fixed order, and with
// batch statistics one more pass over the input. The activation is recomputed.
#include <algorithm>

#include "dilated_chain/product_cuda.h"

namespace fastdet::dilated_chain {
namespace {

template <class M>
struct Partials {
  int spans, shares;
  Pack<M, 2>* norms;  // [spans, heads, channels]: what NormSums holds
  M* weights;         // [shares, heads, outputs, channels]
  M* correction;      // [3, channels]
};

// The input's gradient has blocks of four warps, two down a tile and two across. A thread holds three quads of
// channels, every other one, in every 16th pixel of its warp.
constexpr int kInputThreads = 128, kStepOutputs = 16;
template <class M>
constexpr int kOwnPixels = kTall<M> / 2;

// One step of the input's gradient: 16 outputs of one head.
template <class M>
struct InputOperands {
  Quad<M> grad[kStepOutputs / 4][kTilePixels<M> + 2];  // the spare quads spread a row's stores over the banks
  Quad<M> weights[kStepOutputs][kQuads];
  Quad<M> norm[4][kQuads];

  __device__ __forceinline__ void multiply(Slot slot, Patch<M, kOwnPixels<M>> (&sums)[3]) const {
    Quad<M> a[2][kOwnPixels<M>], b[2][3];
    const auto read = [&](int d) {
      if (d % 4 == 0)
        for_each<kOwnPixels<M>, 1>([&](int r, int) { a[d / 4 % 2][r] = grad[d / 4][slot.row + r * kThreadRows]; });
      for_each<3, 1>([&](int q, int) { b[d % 2][q] = weights[d][slot.quad + 2 * q]; });
    };
    read(0);
#pragma unroll
    for (int d = 0; d < kStepOutputs; ++d) {
      if (d + 1 < kStepOutputs) read(d + 1);
      for_each<kOwnPixels<M>, kQuads>([&](int r, int c) {
        M& sum = sums[c / 4].at[r][c % 4];
        sum = fma(a[d / 4 % 2][r][d % 4], b[d % 2][c / 4][c % 4], sum);
      });
    }
  }
};

// Brings those operands through registers, one step ahead of their use. Every thread reads the gradient. Three warps
// read the weights, and the fourth the norm.
template <class M>
class InputReader {
  static constexpr int kLines = kTilePixels<M> / kWarpSize, kWeightReaders = 8 * kQuads;

 public:
  __device__ __forceinline__ InputReader(const Backward& p, const Span& span, int channel)
      : p_(p), span_(span), channel_(channel + threadIdx.x % kQuads * 4) {
    start();
  }

  __device__ __forceinline__ void fetch() {
    const Stage& stage = p_.stage;
    if (left_ <= 0) {
      if (++head_ >= stage.heads) return;
      start();
    }
    const int column = threadIdx.x % 4 * 4, lines = (span_.count - pixel() + kWarpSize - 1) >> 5;
    grad_.fetch(next_grad_, output_rows(stage, kWarpSize), lines, left_ - column);
    other_.fetch(next_other_, of_other_, reads_weights() ? left_ - row() : 2, stage.input.channels - channel_);
    next_grad_ += kStepOutputs, left_ -= kStepOutputs;
    if (reads_weights()) next_other_ += kStepOutputs * of_other_.stride;
  }

  __device__ __forceinline__ void keep(InputOperands<M>& operands) const {
    for_each<kLines, 1>(
        [&](int line, int) { operands.grad[threadIdx.x % 4][pixel() + line * kWarpSize] = grad_.at[line]; });
    Quad<M>* target = (reads_weights() ? operands.weights[row()] : operands.norm[row()]) + threadIdx.x % kQuads;
    target[0] = other_.at[0], target[kQuads] = other_.at[1];
  }

 private:
  static __device__ __forceinline__ int pixel() { return threadIdx.x / 4; }
  static __device__ __forceinline__ bool reads_weights() { return threadIdx.x < kWeightReaders; }
  // The first of two rows. Of the norm's four, the last one is not needed; spare threads read the first two again.
  static __device__ __forceinline__ int row() {
    return threadIdx.x / kQuads * 2 % (reads_weights() ? kStepOutputs : 4);
  }

  __device__ __forceinline__ void start() {
    const Stage& stage = p_.stage;
    const int64_t first = int64_t{head_} * stage.input.pixels() + span_.first + pixel();
    next_grad_ = static_cast<const M*>(p_.grad_output) + first * stage.outputs + threadIdx.x % 4 * 4;
    of_other_ = reads_weights() ? weight_rows(stage, head_) : norm_rows(stage, head_);
    next_other_ = reads_weights() ? weights_of<M>(stage, head_) : norm_of<M>(stage, head_);
    next_other_ += row() * of_other_.stride + channel_;
    left_ = stage.outputs;
  }

  const Backward& p_;
  const Span span_;
  const int channel_;
  int head_ = 0, left_;
  const M *next_grad_, *next_other_;
  Rows of_other_;
  Patch<M, kLines> grad_;
  Patch<M, 2> other_;
};

// Takes a head's gradient back through its ReLU and norm. `sums` gets each channel's NormSums.
template <class T, int Lines, class M>
__device__ __forceinline__ void pass_back(const Affine<M>& norm, const Patch<T, Lines>& x, Patch<M, Lines> passed,
                                          Patch<M, Lines>& grad_x, M (&sums)[8]) {
  Patch<M, Lines> distance, normed;
  for_each<Lines, 4>([&](int r, int i) { distance.at[r][i] = x(r, i) - norm.mean[i]; });
  for_each<Lines, 4>([&](int r, int i) { normed.at[r][i] = fma(distance(r, i), norm.scale[i], norm.shift[i]); });
  for_each<Lines, 4>([&](int r, int i) { passed.at[r][i] = normed(r, i) <= 0 ? 0 : passed(r, i); });
  for_each<Lines, 4>([&](int r, int i) {
    sums[2 * i] += passed(r, i);
    sums[2 * i + 1] = fma(passed(r, i), distance(r, i), sums[2 * i + 1]);
    grad_x.at[r][i] = fma(passed(r, i), norm.scale[i], grad_x(r, i));
  });
}

// A block owns a tile of the input, and keeps it and its gradient in registers over all heads. With a head's own
// product that is three values a position, which limits a thread to 4 × 12 of them.
template <class T, bool ChannelsLast, class M = Math<T>>
__global__ void __launch_bounds__(kInputThreads, 2)
    input_gradient_kernel(const Backward p, const Partials<M> partials) {
  constexpr int kOwn = kOwnPixels<M>;
  auto& shared = shared_memory<InputOperands<M>[2]>();
  const Stage& stage = p.stage;
  const Map& map = stage.input;
  const unsigned blocks = ceil_div(map.channels, kColumns), index = blockIdx.x / blocks;
  const int first = (blockIdx.x - index * blocks) * kColumns;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const Span span = map.span(index, kTilePixels<T>);
  InputReader<M> reader(p, span, first);
  reader.fetch();

  const Slot slot{warp / 2 * kOwn * kThreadRows + lane / 2, warp % 2 * 6 + lane % 2};
  const int channel = first + 4 * slot.quad, lines = lines_in(span.count - slot.row);
  const auto strides = pixels_of<ChannelsLast>(map, kThreadRows);
  const auto at = [&](void* data, int q) {
    return static_cast<T*>(data) + span.offset + offset_in<ChannelsLast>(map, slot.row, channel + 8 * q);
  };
  Patch<T, kOwn> x[3], stored[3] = {};
  Patch<M, kOwn> grad_x[3];
  for_each<3, 1>([&](int q, int) {
    x[q].fetch(at(map.data, q), strides, lines, map.channels - channel - 8 * q);
    if (p.add) stored[q].fetch(at(p.grad_input, q), strides, lines, map.channels - channel - 8 * q);
  });
  reader.keep(shared[0]);
  for_each<3 * kOwn, 4>([&](int n, int i) { grad_x[n / kOwn].at[n % kOwn][i] = stored[n / kOwn](n % kOwn, i); });

  // Each row of warps has sums of its own. After the halvings, a lane holds three of them.
  M* norms =
      reinterpret_cast<M*>(partials.norms + int64_t{2 * index + warp / 2} * stage.heads * map.channels + channel);
  for (int head = 0, buffer = 1; head < stage.heads; ++head, norms += 2 * map.channels) {
    Patch<M, kOwn> grad_active[3] = {};
    for (int left = stage.outputs; left > 0; left -= kStepOutputs) {
      buffer ^= 1;
      __syncthreads();
      reader.fetch();
      shared[buffer].multiply(slot, grad_active);
      reader.keep(shared[buffer ^ 1]);
    }
    M sums[3][8] = {};
    for_each<3, 1>([&](int q, int) {
      const auto row = [&](Row row) { return shared[buffer].norm[row][slot.quad + 2 * q]; };
      pass_back(Affine<M>{row(kMean), row(kScale), row(kShift)}, x[q], grad_active[q], grad_x[q], sums[q]);
    });
    for_each<3, 1>([&](int q, int) { halve<8>(sums[q], 8); });
    for_each<3, 1>([&](int q, int) { halve<4>(sums[q], 4); });
    for_each<3, 1>([&](int q, int) { halve<2>(sums[q], 2); });
    for_each<3, 1>([&](int q, int) { sums[q][0] += __shfl_xor_sync(kFullWarp, sums[q][0], 16); });
    for_each<3, 1>([&](int q, int) {
      if (lane < 16 && channel + 8 * q + lane / 4 < map.channels) norms[16 * q + lane / 2] = sums[q][0];
    });
  }
  for_each<3, 1>([&](int q, int) {
    for_each<kOwn, 4>([&](int r, int i) { stored[q].at[r][i] = static_cast<T>(grad_x[q](r, i)); });
    stored[q].put(at(p.grad_input, q), strides, lines, map.channels - channel - 8 * q);
  });
}

template <class M>
struct WeightShared {
  typename Product<M>::Shared product;
  SharedNorm<M, kProductRows> norm;
};

// A block owns 64 channels by 48 outputs of one head, over one share of the pixels. Blocks that read the same pixels
// are neighbours.
template <class T, bool ChannelsLast, class M = Math<T>>
__global__ void __launch_bounds__(kProductThreads, kProductBlocks)
    weight_gradient_kernel(const Backward p, const Partials<M> partials) {
  constexpr bool kSquare = ChannelsLast || sizeof(M) == 8;  // a patch of one pixel needs more registers
  constexpr int kPixels = kSquare ? 4 : 1, kOwnQuads = 4 / kPixels, kGradReaders = 8 * kQuads;
  auto& shared = shared_memory<WeightShared<M>>();
  const Stage& stage = p.stage;
  const Map& map = stage.input;
  const unsigned groups = ceil_div(stage.outputs, kColumns), job = blockIdx.x / groups, thread = threadIdx.x;
  const int head = job % stage.heads, first_channel = job / stage.heads * kProductRows;
  const int first_output = blockIdx.x % groups * kColumns, share = blockIdx.y;
  const int channels = map.channels - first_channel, outputs = stage.outputs - first_output;
  for (int index = thread; index < shared.norm.kValues; index += kProductThreads) {
    const M* norm = norm_of<M>(stage, head) + first_channel;
    shared.norm.keep(index, shared.norm.fetch(norm, stage.state.normed, channels, index));
  }

  const int spans = map.spans(kProductDepth), each = spans / partials.shares, longer = spans % partials.shares;
  const Span start = map.span(share * each + min(share, longer), kProductDepth);
  const int pixel = kSquare ? thread / 16 * 4 : thread % kWarpSize;
  const int quad = kSquare ? thread % 16 : thread / kWarpSize * 4;
  const int grad_pixel = thread / kQuads * 4, grad_quad = thread % kQuads;
  const T* input =
      static_cast<const T*>(map.data) + start.offset + offset_in<ChannelsLast>(map, pixel, first_channel + 4 * quad);
  const M* grad = static_cast<const M*>(p.grad_output) + first_output + 4 * grad_quad +
                  (int64_t{head} * map.pixels() + start.first + grad_pixel) * stage.outputs;

  Patch<T, kPixels, 4 * kOwnQuads> x;
  Patch<M, 4> g;
  int left = map.plane - start.first % map.plane;  // in this run
  const auto fetch = [&] {
    x.fetch(input, pixels_of<ChannelsLast>(map, 1), left - pixel, channels - 4 * quad);
    if (thread < kGradReaders) g.fetch(grad, output_rows(stage), left - grad_pixel, outputs - 4 * grad_quad);
    const int taken = ChannelsLast ? kProductDepth : min(left, kProductDepth);
    input += offset_in<ChannelsLast>(map, taken, 0), grad += taken * stage.outputs, left -= taken;
    if (!ChannelsLast && left == 0) input += offset_in<ChannelsLast>(map, 0, map.channels - 1), left = map.plane;
  };
  const auto keep = [&](typename Product<M>::Operands& operands) {
    for_each<kOwnQuads, 1>([&](int q, int) {
      const Patch<M, kPixels> active = shared.norm[quad + q].activate(x, 4 * q);
      for_each<kPixels, 1>([&](int r, int) { operands.left[pixel + r][quad + q] = active.at[r]; });
    });
    if (thread < kGradReaders) for_each<4, 1>([&](int r, int) { operands.right[grad_pixel + r][grad_quad] = g.at[r]; });
  };
  __syncthreads();
  Product<M> product(shared.product);
  product.add(each + (share < longer), fetch, keep);

  const int64_t row = (int64_t{share} * stage.heads + head) * stage.outputs + first_output;
  M* target = partials.weights + row * map.channels + first_channel;
  product.template finish<true>([&](int channel, int output, const Quad<M>& sums) {
    const Planes strides{0, map.channels};
    Patch<M, 1>{{sums}}.put(target + (output * map.channels + channel), strides, channels - channel, outputs - output);
  });
}

template <class M>
__device__ __forceinline__ void finish_channels(const Backward& p, const Partials<M>& partials) {
  SpanSums* shared = &shared_memory<SpanSums>();  // one for each head
  const int heads = p.stage.heads, channels = p.stage.input.channels, channel = min(SpanSums::channel(), channels - 1);
  for (int head = 0; head < heads; ++head) {
    Pack<double, 2> sums{};
#pragma unroll 4
    for (int span = SpanSums::share(); span < partials.spans; span += SpanSums::kShares) {
      const Pack<M, 2> part = partials.norms[(int64_t{span} * heads + head) * channels + channel];
      sums[0] += part[0], sums[1] += part[1];
    }
    shared[head].keep(sums);
  }
  __syncthreads();
  if (SpanSums::share() > 0 || SpanSums::channel() >= channels) return;
  finish_norms(p, channel, partials.correction, [&](int head) {
    const Pack<double, 2> total = shared[head].total();
    return NormSums{total[0], total[1]};
  });
}

// The first `norm_blocks` blocks finish the norms. The others give each weight a thread.
template <class M>
__global__ void __launch_bounds__(SpanSums::kThreads)
    finish_kernel(const Backward p, const Partials<M> partials, unsigned norm_blocks) {
  if (blockIdx.x < norm_blocks) return finish_channels(p, partials);
  const Stage& stage = p.stage;
  const unsigned channels = stage.input.channels, count = stage.heads * stage.outputs * channels;
  const unsigned index = (blockIdx.x - norm_blocks) * SpanSums::kThreads + threadIdx.x;
  if (index >= count) return;
  const M* part = partials.weights + index;
  M sum = 0;
#pragma unroll 8
  for (int share = 0; share < partials.shares; ++share, part += count) sum += *part;
  const unsigned row = index / channels, head = row / stage.outputs;
  const int64_t weight = stage.head[head].weight + (row - head * stage.outputs) * stage.head[head].weight_stride;
  static_cast<M*>(p.grad_parameters)[weight + (index - row * channels)] = sum;
}

// One block per tile: two values in and one out.
template <class T, bool ChannelsLast, class M = Math<T>>
__global__ void __launch_bounds__(kTileThreads)
    correct_kernel(const Map map, void* grad_input, const M* __restrict__ correction) {
  auto& norm = shared_memory<SharedNorm<M, kColumns>>();
  const Place<ChannelsLast> place(map, kTilePixels<T>);
  const M entry = norm.fetch(correction + place.first, map.channels, map.channels - place.first, threadIdx.x);
  T* target = static_cast<T*>(grad_input) + place.offset;
  const auto strides = pixels_of<ChannelsLast>(map, kThreadRows);
  const int lines = lines_in(place.pixels);
  Patch<T, kTall<T>> x, grad;
  x.fetch(static_cast<const T*>(map.data) + place.offset, strides, lines, place.channels);
  grad.fetch(target, strides, lines, place.channels);
  norm.keep(threadIdx.x, entry);
  __syncthreads();
  const Affine<M> term = norm[place.slot.quad];
  for_each<kTall<T>, 4>([&](int r, int i) { grad.at[r][i] = static_cast<T>(grad(r, i) + term(x(r, i), i)); });
  grad.put(target, strides, lines, place.channels);
}

template <class T, bool ChannelsLast>
void backward(const Backward& p, Context& context) {
  using M = Math<T>;
  const Map& map = p.stage.input;
  const int heads = p.stage.heads, spans = 2 * map.spans(kTilePixels<T>);
  const int64_t columns = int64_t{heads} * map.channels, weights = columns * p.stage.outputs;
  const int owners = ceil_div(map.channels, kProductRows) * heads * ceil_div(p.stage.outputs, kColumns);
  // Five waves of blocks even out the multiprocessors' loads. A share of under 8 steps would not repay its sum.
  const int waves = 5 * kProductBlocks * context.multiprocessors;
  const int shares = std::max(1, std::min(waves / owners, map.spans(kProductDepth) / 8));
  const Partials<M> partials{spans, shares, context.scratch<Pack<M, 2>>(columns * spans),
                             context.scratch<M>(shares * weights), context.scratch<M>(3 * map.channels)};
  const unsigned tiles = tiles_of(map, kTilePixels<T>), norm_blocks = blocks_for(map.channels, SpanSums::kChannels);
  launch(context, input_gradient_kernel<T, ChannelsLast>, tiles, kInputThreads, sizeof(InputOperands<M>[2]), p,
         partials);
  launch(context, weight_gradient_kernel<T, ChannelsLast>, dim3(owners, shares), kProductThreads,
         sizeof(WeightShared<M>), p, partials);
  launch(context, finish_kernel<M>, norm_blocks + blocks_for(weights, SpanSums::kThreads), SpanSums::kThreads,
         heads * sizeof(SpanSums), p, partials, norm_blocks);
  if (!p.stage.uses_batch()) return;
  launch(context, correct_kernel<T, ChannelsLast>, tiles, kTileThreads, sizeof(SharedNorm<M, kColumns>), map,
         p.grad_input, partials.correction);
}

}  // namespace

void run(const Backward& p, Context& context) {
  dispatch_map(p.stage.input, [&](auto zero, auto channels_last) {
    backward<decltype(zero), decltype(channels_last)::value>(p, context);
  });
}

}  // namespace fastdet::dilated_chain
