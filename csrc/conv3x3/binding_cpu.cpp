#include "common/binding.h"
#include "common/resample.h"
#include "conv3x3/conv3x3.h"

namespace fastdet::conv3x3 {
namespace {

const float* floats(Call& call, const char* name, const Tensor& tensor, const Sizes& shape, Layout layout) {
  call.require_shape(name, tensor, shape);
  call.require_dtype(name, tensor, Dtype::Float);
  call.require(tensor.numel() > 0, name, " must not be empty");
  return call.dense(tensor, Dtype::Float, layout).const_data_ptr<float>();
}

// Whether `packed` has the bits of `weight`, which is dense in `layout`.
bool holds(const float* packed, const float* weight, const Shape& shape, Layout layout) {
  const int64_t taps = 9 * shape.inputs;
  std::vector<float> panel(taps * kPanel);
  for (int64_t first = 0; first < shape.outputs; first += kPanel) {
    const int64_t outputs = std::min<int64_t>(kPanel, shape.outputs - first);
    if (outputs < kPanel) std::fill(panel.begin(), panel.end(), 0);
    const int runs = layout == Layout::kChannelsLast ? 9 : 1;
    for (int run = 0; run < runs; ++run) {
      copy_transposed(weight + first * taps + run * shape.inputs, taps, 1, outputs, taps / runs, &panel[run * kPanel],
                      runs * kPanel);
    }
    if (std::memcmp(panel.data(), packed + first * taps, panel.size() * sizeof(float)) != 0) return false;
  }
  return true;
}

// `weight` gives the shape and receives the gradient; the values are read from `packed`.
Tensor winograd(Tensor input, Tensor weight, Tensor packed, std::optional<Tensor> bias, bool relu, bool verify) {
  Call call("conv3x3", input);
  const float* pixels = floats(call, "input", input, {kAny, kAny, kAny, kAny}, Layout::kChannelsLast);
  call.require_shape("weight", weight, {kAny, input.size(1), 3, 3});
  const Shape shape{input.size(0), input.size(2), input.size(3), input.size(1), weight.size(0)};
  const float* taps =
      floats(call, "packed", packed, {ceil_div(shape.outputs, kPanel), shape.inputs, 9, kPanel}, Layout::kContiguous);
  if (verify) {
    const Layout layout = layout_of(weight);
    call.require(holds(taps, floats(call, "weight", weight, sizes_of(weight), layout), shape, layout),
                 "packed must hold weight's values, which have changed: call pack_conv3x3(weight) again");
  }
  const float* offsets = bias ? floats(call, "bias", *bias, {shape.outputs}, Layout::kContiguous) : nullptr;
  Tensor output =
      call.empty({shape.batch, shape.outputs, shape.height, shape.width}, Dtype::Float, Layout::kChannelsLast);
  run(Forward{shape, pixels, taps, offsets, relu, output.mutable_data_ptr<float>()}, call);
  return output;
}

Tensor winograd_weight_backward(Tensor grad, Tensor input) {
  Call call("conv3x3", input);
  const float* pixels = floats(call, "input", input, {kAny, kAny, kAny, kAny}, Layout::kChannelsLast);
  const float* grads =
      floats(call, "grad", grad, {input.size(0), kAny, input.size(2), input.size(3)}, Layout::kChannelsLast);
  const Shape shape{input.size(0), input.size(2), input.size(3), input.size(1), grad.size(1)};
  Tensor grad_weight = call.empty({shape.outputs, shape.inputs, 3, 3}, Dtype::Float, Layout::kChannelsLast);
  run(WeightGradient{shape, pixels, grads, grad_weight.mutable_data_ptr<float>()}, call);
  return grad_weight;
}

FASTDET_OP(winograd);
FASTDET_OP(winograd_weight_backward);

}  // namespace
}  // namespace fastdet::conv3x3
