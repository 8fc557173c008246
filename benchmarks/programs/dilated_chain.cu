// The dilated chain's wide stage, with three heads of 48 outputs: its products against the fp32 peak, and its batch
// statistics against a copy.
#include "dilated_chain/dilated_chain.h"

#include <algorithm>

#include "bench.h"

namespace fastdet::bench {
namespace {

using namespace dilated_chain;

constexpr int kHeads = 3, kOutputs = 48;

struct Shape {
  int images, plane, channels;
};

// A stage with random values, on the host and on the device.
struct Wide {
  const Shape shape;
  const bool channels_last;
  const int pixels = shape.images * shape.plane, channels = shape.channels, normed = kHeads * channels;
  const std::vector<float> x = random_values(size_t{1} * pixels * channels, 1);
  const std::vector<float> parameters = random_values(normed * (2 + kOutputs), 2);
  const std::vector<float> table = random_values(kRows * normed, 3);
  const Array<float> device_x{x}, device_parameters{parameters}, device_table{table};

  Stage stage(bool batch) const {
    const Map rows{device_x.data(), Dtype::Float, 1, pixels, channels, channels, 1};
    const Map planes{device_x.data(), Dtype::Float, shape.images, shape.plane, channels, 1, shape.plane};
    const State state{Dtype::Float, normed, device_parameters.data(), device_table.data()};
    Stage stage{state, channels_last ? rows : planes, kOutputs, kHeads, {}};
    for (int h = 0; h < kHeads; ++h) stage.head[h] = {{h * channels, channels, 1e-5, batch}, weight(h, 0, 0), channels};
    return stage;
  }

  size_t at(size_t pixel, int c) const {
    return channels_last ? pixel * channels + c
                         : (pixel / shape.plane * channels + c) * shape.plane + pixel % shape.plane;
  }
  int weight(int head, int output, int c) const { return 2 * normed + (head * kOutputs + output) * channels + c; }
  size_t hidden(size_t head, int pixel, int output) const { return (head * pixels + pixel) * kOutputs + output; }
  float entry(Row row, int head, int c) const { return table[row * normed + head * channels + c]; }
  float distance(int head, int pixel, int c) const { return x[at(pixel, c)] - entry(kMean, head, c); }
  float active(int head, int pixel, int c) const {
    return std::max(std::fma(distance(head, pixel, c), entry(kScale, head, c), entry(kShift, head, c)), 0.f);
  }
  double flops() const { return 2.0 * pixels * normed * kOutputs; }

  template <class Visit>
  void for_each_value(Visit visit) const {
    for (int head = 0; head < kHeads; ++head) {
      for (int pixel = 0; pixel < pixels; ++pixel) {
        for (int c = 0; c < channels; ++c) visit(head, pixel, c, active(head, pixel, c));
      }
    }
  }
};

void forward(Bench& bench, Shape small, Shape full, bool channels_last) {
  const Wide wide{bench.small ? small : full, channels_last};
  std::vector<double> expected(wide.hidden(kHeads, 0, 0));
  wide.for_each_value([&](int head, int pixel, int c, double active) {
    for (int o = 0; o < kOutputs; ++o)
      expected[wide.hidden(head, pixel, o)] += active * wide.parameters[wide.weight(head, o, c)];
  });
  const Array<float> hidden(expected.size());
  bench.ours([&] { run(Forward{wide.stage(false), hidden.data(), false}, bench); },
             [&] { expect_close("hidden", hidden.read(), expected); });
  bench.against_peak(wide.flops());
}

void backward(Bench& bench, Shape small, Shape full, bool channels_last) {
  const Wide wide{bench.small ? small : full, channels_last};
  const std::vector<float> grad = random_values(wide.hidden(kHeads, 0, 0), 4), start = random_values(wide.x.size(), 5);
  std::vector<double> to_x(start.begin(), start.end()), to_parameters(wide.parameters.size());
  wide.for_each_value([&](int head, int pixel, int c, double active) {
    if (active == 0) return;
    double passed = 0;
    for (int o = 0; o < kOutputs; ++o) {
      passed += grad[wide.hidden(head, pixel, o)] * wide.parameters[wide.weight(head, o, c)];
      to_parameters[wide.weight(head, o, c)] += grad[wide.hidden(head, pixel, o)] * active;
    }
    to_x[wide.at(pixel, c)] += passed * wide.entry(kScale, head, c);
    const int norm = head * wide.channels + c;
    to_parameters[norm] += passed * wide.distance(head, pixel, c) * wide.entry(kInverseDeviation, head, c);
    to_parameters[wide.normed + norm] += passed;
  });
  const Array<float> grad_hidden(grad), grad_x(start), grad_parameters(to_parameters.size());
  bench.ours(
      [&] { run(Backward{wide.stage(false), grad_hidden.data(), grad_x.data(), true, grad_parameters.data()}, bench); },
      [&] {
        expect_close("the input's gradient", grad_x.read(), to_x);
        expect_close("the parameters' gradient", grad_parameters.read(), to_parameters, 1e-3);
      });
  bench.against_peak(2 * wide.flops());
}

void statistics(Bench& bench, Shape small, Shape full, bool channels_last) {
  const Wide wide{bench.small ? small : full, channels_last};
  std::vector<double> means(wide.normed), variances(wide.normed);
  wide.for_each_value([&](int head, int pixel, int c, double) {
    means[head * wide.channels + c] += double{wide.x[wide.at(pixel, c)]} / wide.pixels;
  });
  wide.for_each_value([&](int head, int pixel, int c, double) {
    const int norm = head * wide.channels + c;
    variances[norm] += std::pow(wide.x[wide.at(pixel, c)] - means[norm], 2) / (wide.pixels - 1);
  });
  const auto found = [&](Row row) {
    const std::vector<float> table = wide.device_table.read();
    return std::vector<float>(table.begin() + row * wide.normed, table.begin() + (row + 1) * wide.normed);
  };
  bench.ours([&] { run(FoldBatch{wide.stage(true)}, bench); },
             [&] {
               expect_close("the mean", found(kMean), means, 1e-5);
               expect_close("the variance", found(kVariance), variances, 1e-5);
             });
  bench.against_copy(wide.device_x.bytes());
}

// A layer's dilated 3×3 to 12 channels, and their share of the next layer's bottleneck, on one image.
void grow(Bench& bench, int side) {
  constexpr int kGrowth = 12, kDilation = 2, kNormed = kOutputs + kGrowth;
  constexpr int kWeights = 2 * kNormed, kNextWeights = kWeights + kTaps * kGrowth * kOutputs;
  const int pixels = side * side;
  const std::vector<float> x = random_values(pixels * kOutputs, 1), start = random_values(x.size(), 2);
  const std::vector<float> parameters = random_values(kNextWeights + kOutputs * kGrowth, 3);
  const std::vector<float> table = random_values(kRows * kNormed, 4);
  const auto active = [&](double value, int c) {
    return std::max((value - table[kMean * kNormed + c]) * table[kScale * kNormed + c] + table[kShift * kNormed + c],
                    0.0);
  };
  std::vector<double> grown(pixels * kGrowth), next(start.begin(), start.end());
  for (int i = 0; i < pixels * kGrowth; ++i) {
    const int pixel = i / kGrowth, g = i % kGrowth;
    for (int tap = 0; tap < kTaps; ++tap) {
      const int row = pixel / side + (tap / 3 - 1) * kDilation, column = pixel % side + (tap % 3 - 1) * kDilation;
      if (row < 0 || row >= side || column < 0 || column >= side) continue;
      for (int c = 0; c < kOutputs; ++c)
        grown[i] += active(x[(row * side + column) * kOutputs + c], c) *
                    parameters[kWeights + (tap * kGrowth + g) * kOutputs + c];
    }
    for (int o = 0; o < kOutputs; ++o)
      next[pixel * kOutputs + o] += active(grown[i], kOutputs + g) * parameters[kNextWeights + o * kGrowth + g];
  }

  const Array<float> device_x(x), device_parameters(parameters), device_table(table), device_grown(grown.size()),
      device_next(start);
  const auto stage = [&](float* input, int first, int channels, int outputs, int weights) {
    return Stage{{Dtype::Float, kNormed, device_parameters.data(), device_table.data()},
                 {input, Dtype::Float, 1, pixels, channels, channels, 1},
                 outputs,
                 1,
                 {{{first, channels, 1e-5, false}, weights, channels}}};
  };
  const Grow params{stage(device_x.data(), 0, kOutputs, kTaps * kGrowth, kWeights),
                    {Dtype::Float, pixels, side, side, kDilation, kGrowth, nullptr, device_grown.data(), kGrowth},
                    {stage(device_grown.data(), kOutputs, kGrowth, kOutputs, kNextWeights), device_next.data(), true}};
  bench.ours([&] { run(params, bench); },
             [&] {
               expect_close("the new channels", device_grown.read(), grown);
               expect_close("the next bottleneck", device_next.read(), next);
             });
  bench.against_peak(2.0 * pixels * (kTaps + 1) * kGrowth * kOutputs);
}

constexpr Shape kBatch{8, 38 * 38, 768}, kImage{1, 38 * 38, 768}, kQuarterImage{1, 19 * 19, 768};
constexpr Shape kForward{1, 20 * 38, 384}, kBackward{1, 20 * 19, 384}, kStatistics{4, 38 * 38, 384};

}  // namespace

FASTDET_CASE("chain-forward", kOneSm, forward(bench, kForward, kBatch, true));
FASTDET_CASE("chain-forward-nchw", kOneSm, forward(bench, kForward, kBatch, false));
FASTDET_CASE("chain-forward-batch-1", kQuarterGpu, forward(bench, kQuarterImage, kImage, true));
FASTDET_CASE("chain-forward-batch-1-nchw", kQuarterGpu, forward(bench, kQuarterImage, kImage, false));
FASTDET_CASE("chain-grow-batch-1", kWholeGpu, grow(bench, bench.small ? 19 : 38));
FASTDET_CASE("chain-backward", kOneSm, backward(bench, kBackward, kBatch, true));
FASTDET_CASE("chain-backward-nchw", kOneSm, backward(bench, kBackward, kBatch, false));
FASTDET_CASE("chain-statistics", kQuarterGpu, statistics(bench, kStatistics, kBatch, true));
FASTDET_CASE("chain-statistics-nchw", kQuarterGpu, statistics(bench, kStatistics, kBatch, false));

}  // namespace fastdet::bench
