// A stage's forward pass. A block owns 64 pixels by 48 outputs of one head, and applies the head's BN-ReLU on the way
// from registers to shared memory. The blocks of one tile are neighbours, so the input leaves device memory once and L2
// serves the other heads. The next operands are on their way while these are multiplied.
#include "dilated_chain/product_cuda.h"

namespace fastdet::dilated_chain {
namespace {

// Where a step keeps channel `i` of a quad. A quad's channels lie 8 lines apart, so that a warp which transposes
// quads stores to every bank once.
__device__ __forceinline__ int line_of(int quad, int i) { return 8 * i + quad; }

template <class T, bool ChannelsLast, class M = Math<T>>
__global__ void __launch_bounds__(kProductThreads, kProductBlocks) forward_kernel(const Forward p) {
  constexpr int kPixels = ChannelsLast ? 4 : 2, kOwnQuads = 4 / kPixels, kApart = ChannelsLast ? 1 : kWarpSize;
  const Stage& stage = p.stage;
  const Map& map = stage.input;
  const unsigned groups = ceil_div(stage.outputs, kColumns), job = blockIdx.x / groups, thread = threadIdx.x;
  const int head = job % stage.heads, first_output = blockIdx.x % groups * kColumns;
  const int outputs = stage.outputs - first_output;
  const Span span = map.span(job / stage.heads, kProductRows);

  const int pixel = ChannelsLast ? thread / 8 * 4 : thread % kWarpSize;
  const int quad = ChannelsLast ? thread % 8 : thread / kWarpSize * 2;
  const int output = thread / 8 * 3, weight_quad = thread % 8, lines = ceil_div(span.count - pixel, kApart);
  const Rows of_weights = weight_rows(stage, head), of_norm = norm_rows(stage, head);
  const T* input = static_cast<const T*>(map.data) + span.offset + offset_in<ChannelsLast>(map, pixel, 4 * quad);
  const M* weights = weights_of<M>(stage, head) + (first_output + output) * of_weights.stride + 4 * weight_quad;
  const M* norm = norm_of<M>(stage, head) + 4 * quad;

  Patch<T, kPixels, 4 * kOwnQuads> x;
  Patch<M, 3> w;
  Affine<M> affine[kOwnQuads];
  int left = map.channels;
  const auto fetch = [&] {
    x.fetch(input, pixels_of<ChannelsLast>(map, kApart), lines, left - 4 * quad);
    w.fetch(weights, of_weights, outputs - output, left - 4 * weight_quad);
    for_each<kOwnQuads, 1>([&](int q, int) { affine[q].fetch(norm + 4 * q, of_norm, left - 4 * (quad + q)); });
    input += offset_in<ChannelsLast>(map, 0, kProductDepth);
    weights += kProductDepth, norm += kProductDepth, left -= kProductDepth;
  };
  const auto keep = [&](typename Product<M>::Operands& operands) {
    for_each<3, 4>([&](int line, int i) {
      reinterpret_cast<M*>(operands.right[line_of(weight_quad, i)])[output + line] = w.at[line][i];
    });
    for_each<kOwnQuads, 1>([&](int q, int) {
      const Patch<M, kPixels> active = affine[q].activate(x, 4 * q);
      for_each<4, 1>([&](int i, int) {
        M* line = reinterpret_cast<M*>(operands.left[line_of(quad + q, i)]) + pixel;
        if constexpr (ChannelsLast) {
          store_pack(line, Quad<M>{{active(0, i), active(1, i), active(2, i), active(3, i)}});
        } else {
          line[0] = active(0, i), line[kApart] = active(1, i);
        }
      });
    });
  };
  Product<M> product(shared_memory<typename Product<M>::Shared>());
  product.add(ceil_div(map.channels, kProductDepth), fetch, keep);

  M* target = static_cast<M*>(p.output) + (int64_t{head} * map.pixels() + span.first) * stage.outputs + first_output;
  product.template finish<false>([&](int row, int column, Quad<M> sums) {
    M* at = target + (row * stage.outputs + column);
    if (p.add) {
      Patch<M, 1> before;
      before.fetch(at, output_rows(stage), span.count - row, outputs - column);
      for_each<4, 1>([&](int i, int) { sums[i] += before(0, i); });
    }
    Patch<M, 1>{{sums}}.put(at, output_rows(stage), span.count - row, outputs - column);
  });
}

}  // namespace

void run(const Forward& p, Context& context) {
  const Stage& stage = p.stage;
  const int64_t blocks = int64_t{stage.input.spans(kProductRows)} * stage.heads * ceil_div(stage.outputs, kColumns);
  dispatch_map(stage.input, [&](auto zero, auto channels_last) {
    using T = decltype(zero);
    launch(context, forward_kernel<T, decltype(channels_last)::value>, blocks_for(blocks, 1), kProductThreads,
           sizeof(typename Product<Math<T>>::Shared), p);
  });
}

}  // namespace fastdet::dilated_chain
