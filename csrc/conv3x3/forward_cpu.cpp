// Winograd convolution on the CPU. A task owns a block of tiles in a slice of the output channels, so each output has
// one writer. It transforms the tiles once, and then works through its channels a panel at a time. Weights are
// transformed as they are needed: that is a few per cent of the arithmetic, while keeping them transformed would take
// four times the memory and the bandwidth. Bound by the multiply-adds.
#include <cmath>
#include <numeric>
#include <vector>

#include "common/cpu.h"
#include "common/gemm.h"
#include "conv3x3/winograd.h"

namespace fastdet::conv3x3 {
namespace {

constexpr int kRows = simd::kRegisters == 32 ? 12 : 6;  // tiles in a register tile
constexpr int kWidth = 2 * kLanes;                      // output channels in one
constexpr int kSkew = 16;                               // keeps neighbouring rows out of the same cache sets

class Worker {
 public:
  Worker(const Forward& params, int64_t max_tiles, Context& context)
      : p_(params),
        tile_stride_(round_up(p_.shape.inputs, kLanes) + (p_.shape.inputs % 256 ? 0 : kSkew)),
        pixels_stride_(max_tiles * tile_stride_ + kSkew),
        weights_stride_(p_.shape.inputs * kWidth + kSkew),
        products_stride_(max_tiles * kWidth + kSkew),
        pixels_(context.scratch<float>(kPoints * (pixels_stride_ + products_stride_) + 6 * weights_stride_)),
        products_(pixels_ + kPoints * pixels_stride_),
        weights_(products_ + kPoints * products_stride_) {}

  void convolve(int64_t first_tile, int64_t tiles, int64_t first_output, int64_t last_output) {
    const int64_t inputs = p_.shape.inputs;
    for (int64_t t = 0; t < round_up(tiles, kRows); ++t) {  // spare rows repeat the last tile
      transform_tile<6, from_pixels>({p_.shape, first_tile + std::min(t, tiles - 1)}, p_.input, inputs, 0, inputs,
                                     pixels_ + t * tile_stride_, pixels_stride_);
    }
    for (int64_t output = first_output; output < last_output; output += kWidth) {
      if (last_output - output > kLanes) {
        panel<2>(first_tile, tiles, output);
      } else {
        panel<1>(first_tile, tiles, output);
      }
    }
  }

 private:
  template <int Vectors>
  void panel(int64_t first_tile, int64_t tiles, int64_t output) {
    for (int row = 0; row < 6; ++row) {
      for (int v = 0; v < Vectors; ++v) transform_weights(row, output + v * kLanes, weights_ + v * kLanes);
      for (int column = 0; column < 6; ++column) {
        const int point = row * 6 + column;
        multiply<Vectors>(pixels_ + point * pixels_stride_, weights_ + column * weights_stride_, tiles,
                          products_ + point * products_stride_);
      }
    }
    for (int64_t t = 0; t < tiles; ++t) {
      const Patch<4> patch(p_.shape, first_tile + t);
      for (int v = 0; v < Vectors; ++v) write_tile(patch, products_ + t * kWidth + v * kLanes, output + v * kLanes);
    }
  }

  // One row of G g Gᵀ, for a vector of output channels and every input channel.
  void transform_weights(int row, int64_t output, float* target) const {
    const int64_t inputs = p_.shape.inputs, stride = weights_stride_;
    const float* taps = p_.packed + output / kPanel * inputs * 9 * kPanel + output % kPanel;
    const float top = kG[row][0], middle = kG[row][1], bottom = kG[row][2];
    for (int64_t c = 0; c < inputs; ++c, taps += 9 * kPanel, target += kWidth) {
      const auto tap = [&](int i) { return simd::load(taps + i * kPanel); };
      const auto mix = [&](int x) {
        return add_scaled(add_scaled(top * tap(x), middle, tap(3 + x)), bottom, tap(6 + x));
      };
      const Line<6> points = from_taps({mix(0), mix(1), mix(2)});
      for (int column = 0; column < 6; ++column) simd::store(target + column * stride, points[column]);
    }
  }

  template <int Vectors>
  [[gnu::noinline]] void multiply(const float* pixels, const float* weights, int64_t tiles, float* products) const {
    const int64_t stride = tile_stride_, inputs = p_.shape.inputs;
    for (int64_t t = 0; t < tiles; t += kRows) {
      V sums[kRows][Vectors] = {};
      simd::multiply_tile(pixels + t * stride, stride, 1, weights, kWidth, inputs, sums);
#pragma GCC unroll 24
      for (int i = 0; i < kRows * Vectors; ++i) {
        simd::store(products + (t + i / Vectors) * kWidth + i % Vectors * kLanes, sums[i / Vectors][i % Vectors]);
      }
    }
  }

  void write_tile(const Patch<4> patch, const float* products, int64_t output) const {
    const int64_t outputs = p_.shape.outputs, count = outputs - output, stride = products_stride_;
    const V bias = p_.bias ? simd::load(p_.bias + output, count) : V{};
    const V floor = simd::broadcast(p_.relu ? 0.0f : -INFINITY);
    float* const target = p_.output + output;
    const auto read = [&](int row, int column) { return simd::load(products + (row * 6 + column) * stride); };
    const auto finish = [&](V value) { return greater(floor, value + bias); };  // in this order, NaN stays NaN
    if (patch.is_whole() && count >= kLanes) {
      return transform<6, 4, to_outputs>(read, [&](int row, int column, V value) {
        simd::store(target + patch.pixel(row, column) * outputs, finish(value));
      });
    }
    V edge[16];
    transform<6, 4, to_outputs>(read, [&](int row, int column, V value) { edge[row * 4 + column] = finish(value); });
    for (int i = 0; i < 16; ++i) {
      if (patch.contains(i / 4, i % 4)) simd::store(target + patch.pixel(i / 4, i % 4) * outputs, edge[i], count);
    }
  }

  const Forward p_;
  const int64_t tile_stride_, pixels_stride_, weights_stride_, products_stride_;
  float *const pixels_, *const products_, *const weights_;
};

}  // namespace

void run(const Forward& params, Context& context) {
  const Shape& shape = params.shape;
  const int64_t tiles = tile_count(shape), threads = thread_count();
  // Longer blocks spread the weights' transform wider but leave the cache. On Zen 3, 48 tiles were best for 768 to 32
  // channels, and 96 or more for 256 to 256.
  const int64_t most = std::clamp<int64_t>(shape.outputs / 2, 48, 120);
  const int64_t block = round_up(ceil_div(tiles, ceil_div(tiles, most)), kRows), blocks = ceil_div(tiles, block);
  // If the blocks are too few to keep the threads evenly busy, the output channels are divided too.
  const int64_t wanted_slices = blocks >= 4 * threads ? 1 : threads / std::gcd(blocks, threads);
  const int64_t slice = round_up(ceil_div(shape.outputs, wanted_slices), kWidth);
  const int64_t slices = ceil_div(shape.outputs, slice);

  std::vector<Worker> workers;
  for (int64_t i = 0; i < std::min(threads, blocks * slices); ++i) workers.emplace_back(params, block, context);
  parallel_tasks(blocks * slices, workers.size(), [&](int64_t task, int worker) {
    const int64_t tile = task / slices * block, output = task % slices * slice;
    workers[worker].convolve(tile, std::min(block, tiles - tile), output, std::min(output + slice, shape.outputs));
  });
}

}  // namespace fastdet::conv3x3
