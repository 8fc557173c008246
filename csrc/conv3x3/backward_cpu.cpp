// The weights' gradient is Gᵀ [Σ over tiles of (A dy Aᵀ) ⊙ (Bᵀ d B)] G. Tiles are taken a block at a time, in order,
// and each task owns a rectangle of channel pairs, so the sums do not depend on the number of threads.
#include "common/cpu.h"
#include "common/gemm.h"
#include "conv3x3/winograd.h"

namespace fastdet::conv3x3 {
namespace {

constexpr int kRows = simd::kRegisters == 32 ? 12 : 6;  // output channels in a register tile
constexpr int kOutputs = 48, kInputs = 32;              // a task's rectangle
constexpr int kMaxTiles = 128;
constexpr int kSkew = 16;  // keeps the points out of each other's cache sets
constexpr int kSumsStride = kOutputs * kInputs + kSkew;

// A block of transformed tiles, as [group of Width channels][point][tile][channel].
template <int Width>
struct Block {
  Block(int64_t channels, int64_t tiles, Context& context)
      : channels(channels),
        groups(ceil_div(channels, Width)),
        stride(tiles * Width + kSkew),
        values(context.scratch<float>(groups * kPoints * stride)) {}

  float* at(int64_t group, int point) const { return values + (group * kPoints + point) * stride; }
  int64_t width(int64_t group) const { return std::min<int64_t>(Width, channels - group * Width); }

  template <int Size, Line<6> (*Step)(const Line<Size>&)>
  void fill(const Patch<Size>& patch, const float* map, int64_t tile) const {
    for (int64_t group = 0; group < groups; ++group) {
      transform_tile<Size, Step>(patch, map, channels, group * Width, group * Width + width(group),
                                 at(group, 0) + tile * Width, stride);
    }
    // Register tiles reach past the last channel. Their sums are dropped, but stray denormals would slow them down.
    for (int64_t channel = round_up(width(groups - 1), kLanes); channel < Width; channel += kLanes) {
      for (int point = 0; point < kPoints; ++point) simd::store(at(groups - 1, point) + tile * Width + channel, V{});
    }
  }

  const int64_t channels, groups, stride;
  float* const values;
};

[[gnu::noinline]] void multiply(const float* grads, int64_t outputs, const float* pixels, int64_t inputs, int64_t tiles,
                                float* target) {
  for (int64_t input = 0; input < inputs; input += 2 * kLanes) {
    for (int64_t output = 0; output < outputs; output += kRows) {
      V sums[kRows][2] = {};
      simd::multiply_tile(grads + output, 1, kOutputs, pixels + input, kInputs, tiles, sums);
#pragma GCC unroll 24
      for (int i = 0; i < 2 * kRows; ++i) {
        simd::store(target + (output + i / 2) * kInputs + input + i % 2 * kLanes, sums[i / 2][i % 2]);
      }
    }
  }
}

// Turns one output channel's sums into its nine taps, each a row of `stride` input channels.
void add_taps(const float* sums, int64_t inputs, float* taps, int64_t stride, bool first_block) {
  for (int64_t input = 0; input < inputs; input += kLanes) {
    transform<6, 3, to_taps>(
        [&](int row, int column) { return simd::load(sums + (row * 6 + column) * kSumsStride + input); },
        [&](int row, int column, V value) {
          float* const target = taps + (row * 3 + column) * stride + input;
          simd::store(target, first_block ? value : value + simd::load(target, inputs - input), inputs - input);
        });
  }
}

}  // namespace

void run(const WeightGradient& p, Context& context) {
  const Shape& shape = p.shape;
  const int64_t all_tiles = tile_count(shape), block = ceil_div(all_tiles, ceil_div(all_tiles, kMaxTiles));
  const Block<kInputs> pixels(shape.inputs, block, context);
  const Block<kOutputs> grads(shape.outputs, block, context);
  const int workers = thread_count();
  float* const all_sums = context.scratch<float>(workers * kPoints * kSumsStride);

  for (int64_t first = 0; first < all_tiles; first += block) {
    const int64_t tiles = std::min(block, all_tiles - first);
    parallel_for(tiles, 1, [&](int64_t begin, int64_t end) {
      for (int64_t t = begin; t < end; ++t) {
        pixels.fill<6, from_pixels>({shape, first + t}, p.input, t);
        grads.fill<4, from_outputs>({shape, first + t}, p.grad_output, t);
      }
    });
    parallel_tasks(grads.groups * pixels.groups, workers, [&](int64_t task, int worker) {
      const int64_t out = task / pixels.groups, in = task % pixels.groups;
      float* const sums = all_sums + worker * kPoints * kSumsStride;
      for (int point = 0; point < kPoints; ++point) {
        multiply(grads.at(out, point), grads.width(out), pixels.at(in, point), pixels.width(in), tiles,
                 sums + point * kSumsStride);
      }
      for (int64_t k = 0; k < grads.width(out); ++k) {
        float* const taps = p.grad_weight + (out * kOutputs + k) * 9 * shape.inputs + in * kInputs;
        add_taps(sums + k * kInputs, pixels.width(in), taps, shape.inputs, first == 0);
      }
    });
  }
}

}  // namespace fastdet::conv3x3
