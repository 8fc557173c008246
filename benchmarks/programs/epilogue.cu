// What follows a convolution in VGG, in a residual block and in HRNet's exchange, against a copy of as many bytes.
#include "epilogue/epilogue.h"

#include <algorithm>

#include "bench.h"

namespace fastdet::bench {
namespace {

using epilogue::Pool;
using epilogue::Shape;

Shape shape_for(const Bench& bench, int small_side, bool channels_last) {
  return bench.small ? Shape{1, 128, small_side, small_side, channels_last} : Shape{8, 128, 152, 152, channels_last};
}

// Calls `visit(index, channel, at)` for each value. `at(k)` is the index of its pixel in a map halved k times.
template <class Visit>
void for_each_value(const Shape& shape, Visit visit) {
  for (int64_t i = 0; i < shape.size(); ++i) {
    const int64_t depth = shape.depth(), pixel = i / depth, row = pixel / shape.width;
    const int channel = shape.channels_last ? i % depth : row / shape.height % shape.channels;
    visit(i, channel,
          [&](int k) { return ((row >> k) * (shape.width >> k) + (pixel % shape.width >> k)) * depth + i % depth; });
  }
}

template <class T = float>
void forward(Bench& bench, const Shape& shape, const std::vector<int>& halvings, Pool pool) {
  const std::vector<float> values = random_values_of<T>(shape.size(), 0),
                           biases = random_values_of<T>(shape.channels, 1);
  Array<T> input = stored_as<T>(values), bias = stored_as<T>(biases), output(shape.pooled(pool).size());
  epilogue::Forward params{{kDtype<T>, shape, input.data(), {bias.data()}, true, pool}};
  params.output = output.data();
  std::vector<std::vector<float>> terms;
  std::vector<Array<T>> residuals;
  int64_t bytes = input.bytes() + output.bytes();
  for (const int k : halvings) {
    residuals.push_back(stored_as<T>(terms.emplace_back(random_values_of<T>(shape.size() >> 2 * k, 2 + k))));
    params.residuals[params.residual_count++] = {residuals.back().data(), k};
    bytes += residuals.back().bytes();
  }

  std::vector<float> expected(output.size());
  for_each_value(shape, [&](int64_t i, int channel, auto at) {
    float sum = values[i] + biases[channel];
    for (size_t term = 0; term < terms.size(); ++term) sum += terms[term][at(halvings[term])];
    float& target = expected[at(pool != Pool::kNone)];
    target = std::max(target, sum);
  });
  bench.ours([&] { run(params, bench); },
             [&] { expect_close("output", output.read(), expected, 1e-4 + kRounding<T>); });
  bench.against_copy(bytes);
}

// Through a ReLU and a frozen norm whose weight and bias train.
void backward(Bench& bench, const Shape& shape) {
  const auto grads = random_values(shape.size(), 0), inputs = random_values(shape.size(), 1);
  const auto outputs = random_values(shape.size(), 2), norms = random_values(shape.channels, 3, 0.5, 2);
  Array<float> grad(grads), input(inputs), output(outputs), norm(norms);
  Array<float> grad_input(shape.size()), grad_bias(shape.channels), grad_weight(shape.channels);
  const epilogue::Affine affine{norm.data(), norm.data(), norm.data(), norm.data()};
  const epilogue::Backward params{{Dtype::Float, shape, input.data(), affine, true, Pool::kNone},
                                  grad.data(),
                                  output.data(),
                                  grad_input.data(),
                                  nullptr,
                                  grad_bias.data(),
                                  grad_weight.data()};

  std::vector<float> expected(shape.size());
  std::vector<double> biases(shape.channels), weights(shape.channels);
  for_each_value(shape, [&](int64_t i, int channel, auto) {
    const double passed = outputs[i] > 0 ? grads[i] : 0, deviation = std::sqrt(norms[channel]);
    expected[i] = passed * deviation;
    biases[channel] += passed, weights[channel] += passed * (inputs[i] - norms[channel]) / deviation;
  });
  bench.ours([&] { run(params, bench); },
             [&] {
               expect_close("grad_input", grad_input.read(), expected);
               expect_close("grad_bias", grad_bias.read(), biases, 1e-3);
               expect_close("grad_weight", grad_weight.read(), weights, 1e-3);
             });
  bench.against_copy(4 * grad.bytes());
}

}  // namespace

FASTDET_CASE("epilogue", kQuarterGpu, forward(bench, shape_for(bench, 38, true), {0}, Pool::kNone));
FASTDET_CASE("epilogue-nchw", kQuarterGpu, forward(bench, shape_for(bench, 38, false), {0}, Pool::kNone));
FASTDET_CASE("epilogue-pool", kQuarterGpu, forward(bench, shape_for(bench, 62, true), {}, Pool::kFloor));
FASTDET_CASE("epilogue-pool-nchw", kQuarterGpu, forward(bench, shape_for(bench, 62, false), {}, Pool::kFloor));
FASTDET_CASE("epilogue-upsampled", kQuarterGpu, forward(bench, shape_for(bench, 40, true), {1, 2, 3}, Pool::kNone));
FASTDET_CASE("epilogue-upsampled-nchw", kQuarterGpu,
             forward(bench, shape_for(bench, 40, false), {1, 2, 3}, Pool::kNone));
FASTDET_CASE("epilogue-bf16-batch-1", kQuarterGpu, forward<BFloat16>(bench, {1, 512, 38, 38, true}, {}, Pool::kNone));
FASTDET_CASE("epilogue-pool-bf16-batch-1", kQuarterGpu,
             forward<BFloat16>(bench, {1, 128, 150, 150, true}, {}, Pool::kFloor));
FASTDET_CASE("epilogue-backward", kQuarterGpu, backward(bench, shape_for(bench, 38, true)));
FASTDET_CASE("epilogue-backward-nchw", kQuarterGpu, backward(bench, shape_for(bench, 38, false)));

}  // namespace fastdet::bench
