// Deformable attention as Deformable DETR's decoder and encoder call it, against mmcv's kernels.
#include "deformable_attention/deformable_attention.h"

#include "bench.h"

#ifdef FASTDET_WITH_MMCV
#define PYTORCH_CUDA_HELPER  // the guard of a header that would bring in torch, which these kernels do not need
#include <ms_deform_attn_cuda_kernel.cuh>
#endif

namespace fastdet::bench {
namespace {

constexpr int kLevels = 4, kPoints = 4, kChannels = 32;

enum Caller { kDecoder, kEncoder };
enum Direction { kForward, kBackward };

// One image of 800×1216. A quarter of a GPU takes a quarter of the heads, and for an encoder an image of 256×384.
attention::Params sizes_of(const Bench& bench, Caller caller) {
  const bool shrunk = bench.small && caller == kEncoder;
  attention::Params p{.dtype = Dtype::Float,
                      .batch = 1,
                      .heads = bench.small ? 2 : 8,
                      .channels = kChannels,
                      .level_count = kLevels,
                      .points = kPoints};
  for (int i = 0; i < kLevels; ++i) {
    p.levels[i] = {ceil_div(shrunk ? 256 : 800, 8 << i), ceil_div(shrunk ? 384 : 1216, 8 << i), p.pixels};
    p.pixels += p.levels[i].height * p.levels[i].width;
  }
  p.queries = caller == kDecoder ? 300 : std::min(p.pixels, 20000);
  return p;
}

// An encoder's queries are the pixels, and look up to 3 pixels about them. A decoder's look over a box, anywhere.
std::vector<float> locations_of(const attention::Params& p, Caller caller) {
  const int query_samples = p.heads * p.row_samples();
  std::vector<float> locations = random_values(size_t{2} * p.queries * query_samples, 1);
  const std::vector<float> boxes = random_values(4 * p.queries, 2, 0, 1);
  for (size_t i = 0; i < locations.size(); ++i) {
    const int axis = i % 2, query = i / 2 / query_samples;
    if (caller == kDecoder) {
      locations[i] = boxes[4 * query + axis] + locations[i] * boxes[4 * query + 2 + axis] / 6;
      continue;
    }
    const attention::Level *own = p.levels, &sampled = p.levels[i / 2 / kPoints % kLevels];
    while (query >= own->first + own->height * own->width) ++own;
    const int pixel = query - own->first;
    const float centre = axis ? (pixel / own->width + 0.5f) / own->height : (pixel % own->width + 0.5f) / own->width;
    locations[i] = centre + 3 * locations[i] / (axis ? sampled.height : sampled.width);
  }
  // Odd multiples of 2⁻¹⁴ are never on a pixel's centre, where the slope would depend on the rounding.
  for (float& location : locations) location = (std::floor(location * 8192) + 0.5f) / 8192;
  return locations;
}

// The inputs, which either dtype holds exactly, and the answers by the definition.
struct Problem {
  attention::Params p;
  std::vector<float> value, locations, weights, grad;
  std::vector<double> output, grad_value, grad_locations, grad_weights;

  Problem(const Bench& bench, Caller caller)
      : p(sizes_of(bench, caller)),
        value(random_values_of<BFloat16>(p.image_stride(), 0)),
        locations(locations_of(p, caller)),
        weights(random_values(locations.size() / 2, 3, 0, 2.f / p.row_samples())),
        grad(random_values_of<BFloat16>(p.queries * p.pixel_stride(), 4)),
        output(grad.size()),
        grad_value(value.size()),
        grad_locations(locations.size()),
        grad_weights(weights.size()) {
    for (size_t sample = 0; sample < weights.size(); ++sample) solve(sample);
  }

  void solve(size_t sample) {
    const attention::Level& level = p.levels[sample / kPoints % kLevels];
    const int row = sample / p.row_samples();
    const double x = double{locations[2 * sample]} * level.width - 0.5;
    const double y = double{locations[2 * sample + 1]} * level.height - 0.5;
    for (int corner = 0; corner < 4; ++corner) {
      const int column = std::floor(x) + corner % 2, line = std::floor(y) + corner / 2;
      if (column < 0 || column >= level.width || line < 0 || line >= level.height) continue;
      const double across = 1 - std::abs(x - column), down = 1 - std::abs(y - line), weight = weights[sample];
      const int pixel = ((level.first + line * level.width + column) * p.heads + row % p.heads) * kChannels;
      double dot = 0;
      for (int i = 0; i < kChannels; ++i) {
        output[row * kChannels + i] += weight * across * down * value[pixel + i];
        grad_value[pixel + i] += weight * across * down * grad[row * kChannels + i];
        dot += value[pixel + i] * grad[row * kChannels + i];
      }
      grad_weights[sample] += across * down * dot;
      grad_locations[2 * sample] += (corner % 2 ? 1 : -1) * level.width * weight * down * dot;
      grad_locations[2 * sample + 1] += (corner / 2 ? 1 : -1) * level.height * weight * across * dot;
    }
  }
};

// `rows` is the result in forward, and its gradient in backward.
template <class T>
struct Tensors {
  const Problem& problem;
  const bool backward;
  const Array<T> value = stored_as<T>(problem.value);
  const Array<float> locations{problem.locations}, weights{problem.weights};
  const Array<T> rows = backward ? stored_as<T>(problem.grad) : Array<T>(problem.grad.size());
  const Array<T> grad_value{backward * value.size()};
  const Array<float> grad_locations{backward * locations.size()}, grad_weights{backward * weights.size()};

  void check() const {
    if (!backward) return expect_close("output", rows.read(), problem.output, 1e-4 + kRounding<T>);
    expect_close("grad_value", grad_value.read(), problem.grad_value, 1e-4 + kRounding<T>);
    expect_close("grad_locations", grad_locations.read(), problem.grad_locations);
    expect_close("grad_weights", grad_weights.read(), problem.grad_weights);
  }
};

template <class T>
void launch_ours(Bench& bench, const Tensors<T>& t) {
  attention::Params p = t.problem.p;
  p.dtype = kDtype<T>, p.value = t.value.data(), p.locations = t.locations.data(), p.weights = t.weights.data();
  if (!t.backward) return run(attention::Forward{p, t.rows.data()}, bench);
  run(attention::Backward{p, t.rows.data(), t.grad_value.data(), t.grad_locations.data(), t.grad_weights.data()},
      bench);
}

#ifdef FASTDET_WITH_MMCV
// mmcv adds to a gradient that torch has cleared with a kernel like this. A memset would be free in a simulator.
__global__ void clear_kernel(float4* values, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) values[i] = {};
}

// With the kernels and the block sizes that mmcv picks for 32 channels.
void launch_mmcv(Bench& bench, const Tensors<float>& t, const int64_t* shapes, const int64_t* firsts) {
  const attention::Params& p = t.problem.p;
  const int count = t.rows.size(), packs = t.value.size() / 4;
  if (!t.backward) {
    return launch(bench, ms_deformable_im2col_gpu_kernel<float>, GET_BLOCKS(count), THREADS_PER_BLOCK, 0, count,
                  t.value.data(), shapes, firsts, t.locations.data(), t.weights.data(), 1, p.pixels, p.heads, kChannels,
                  kLevels, p.queries, kPoints, t.rows.data());
  }
  launch(bench, clear_kernel, blocks_for(packs, 256), 256, 0, reinterpret_cast<float4*>(t.grad_value.data()), packs);
  launch(bench, ms_deformable_col2im_gpu_kernel_shm_blocksize_aware_reduce_v1<float, kChannels>,
         GET_BLOCKS(count, kChannels), kChannels, 0, count, t.rows.data(), t.value.data(), shapes, firsts,
         t.locations.data(), t.weights.data(), 1, p.pixels, p.heads, kChannels, kLevels, p.queries, kPoints,
         t.grad_value.data(), t.grad_locations.data(), t.grad_weights.data());
}
#endif

void race(Bench& bench, Caller caller, Direction direction) {
  const Problem problem(bench, caller);
  const Tensors<float> tensors{problem, direction == kBackward};
  bench.ours([&] { launch_ours(bench, tensors); }, [&] { tensors.check(); });
#ifdef FASTDET_WITH_MMCV
  std::vector<int64_t> table(3 * kLevels);
  for (int i = 0; i < kLevels; ++i) {
    const attention::Level& level = problem.p.levels[i];
    table[2 * i] = level.height, table[2 * i + 1] = level.width, table[2 * kLevels + i] = level.first;
  }
  const Array<int64_t> levels(table);
  bench.peer([&] { launch_mmcv(bench, tensors, levels.data(), levels.data() + 2 * kLevels); },
             [&] { tensors.check(); });
#endif
}

// mmcv's kernels have no bfloat16 form.
void in_bfloat16(Bench& bench, Caller caller, Direction direction) {
  const Problem problem(bench, caller);
  const Tensors<BFloat16> tensors{problem, direction == kBackward};
  bench.ours([&] { launch_ours(bench, tensors); }, [&] { tensors.check(); });
}

}  // namespace

FASTDET_CASE("attention-forward-decoder", kQuarterGpu, race(bench, kDecoder, kForward));
FASTDET_CASE("attention-forward-encoder", kQuarterGpu, race(bench, kEncoder, kForward));
FASTDET_CASE("attention-backward-decoder", kQuarterGpu, race(bench, kDecoder, kBackward));
FASTDET_CASE("attention-backward-encoder", kQuarterGpu, race(bench, kEncoder, kBackward));
FASTDET_CASE("attention-forward-decoder-bf16", kQuarterGpu, in_bfloat16(bench, kDecoder, kForward));
FASTDET_CASE("attention-forward-encoder-bf16", kQuarterGpu, in_bfloat16(bench, kEncoder, kForward));
FASTDET_CASE("attention-backward-decoder-bf16", kQuarterGpu, in_bfloat16(bench, kDecoder, kBackward));
FASTDET_CASE("attention-backward-encoder-bf16", kQuarterGpu, in_bfloat16(bench, kEncoder, kBackward));

}  // namespace fastdet::bench
