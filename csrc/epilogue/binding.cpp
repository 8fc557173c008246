#include "common/feature_map_binding.h"
#include "epilogue/epilogue.h"

namespace fastdet::epilogue {
namespace {

using Optional = std::optional<Tensor>;

constexpr int kMaxDepth = 1 << 20;
constexpr int kMaxPixels = 1 << 30;  // in a batch, so that 32 bits can count them
constexpr int kMaxHalvings = 22;

// The arguments that both directions share, and tensors of the input's dtype and layout.
class Operands {
 public:
  Operands(Call& call, const char* name, const Tensor& map, bool relu, int64_t pool)
      : call_(call), layout_(layout_of(map)) {
    const FeatureMap whole = map_of(call, name, map);
    call.require(whole.channels <= kMaxDepth, name, " must have at most ", kMaxDepth, " channels");
    call.require(whole.batch <= kMaxPixels / std::max<int64_t>(whole.pixels(), 1), name, " must have at most ",
                 kMaxPixels, " pixels in all, got ", shape_of(map));
    call.require(pool >= 0 && pool <= static_cast<int>(Pool::kCeil), "pool must be 0, 1 or 2, got ", pool);
    const bool channels_last = layout_ == Layout::kChannelsLast || whole.pixels() == 1;
    const Shape shape{whole.batch, whole.channels, whole.height, whole.width, channels_last};
    params = {map.scalar_type(), shape, nullptr, {}, relu, static_cast<Pool>(pool)};
  }

  void read_affine(const Optional& bias, const Optional& weight, const Optional& mean, const Optional& variance,
                   double eps) {
    call_.require(weight ? bias && mean && variance : !mean && !variance,
                  "norm needs a weight, a bias, a running_mean and a running_var");
    const auto differs = [&](const Optional& tensor) { return tensor && tensor->scalar_type() != params.dtype; };
    const bool is_wide = differs(bias) || differs(weight) || differs(mean) || differs(variance);
    const auto values = [&](const char* name, const Optional& tensor) -> const void* {
      if (!tensor) return nullptr;
      call_.require_shape(name, *tensor, {params.shape.channels});
      call_.require_floating(name, *tensor);
      return call_.dense(*tensor, is_wide ? math_dtype(params.dtype) : params.dtype).const_data_ptr();
    };
    params.affine = {values(weight ? "norm.bias" : "bias", bias),
                     values("norm.weight", weight),
                     values("norm.running_mean", mean),
                     values("norm.running_var", variance),
                     is_wide,
                     eps};
  }

  const void* read(std::string_view name, const Tensor& map, const Shape& shape) {
    call_.require_shape(name, map, sizes(shape));
    call_.require_dtype(name, map, params.dtype);
    return call_.dense(map, params.dtype, layout_).const_data_ptr();
  }

  Residual read_residual(const std::string& name, const Tensor& map) {
    const FeatureMap coarse = map_of(call_, name, map);
    Shape shape = params.shape;
    int halvings = 0;
    while (halvings < kMaxHalvings && int64_t{coarse.height} << halvings < shape.height) ++halvings;
    call_.require(
        int64_t{coarse.height} << halvings == shape.height && int64_t{coarse.width} << halvings == shape.width, name,
        " must have the input's height and width, or both divided by one power of two; got ", shape_of(map), " for ",
        shape.height, " by ", shape.width);
    shape.height = coarse.height, shape.width = coarse.width;
    return {read(name, map, shape), halvings};
  }

  Tensor empty(const Shape& shape) const { return call_.empty(sizes(shape), params.dtype, layout_); }

  Params params;

 private:
  static Sizes sizes(const Shape& shape) { return {shape.images, shape.channels, shape.height, shape.width}; }

  Call& call_;
  Layout layout_;
};

Tensor conv_epilogue(Tensor input, Optional bias, Optional weight, Optional mean, Optional variance, double eps,
                     bool relu, int64_t pool, std::vector<Tensor> residuals) {
  Call call("conv_epilogue", input);
  Operands operands(call, "input", input, relu, pool);
  operands.read_affine(bias, weight, mean, variance, eps);
  const size_t most = pool ? 0 : kMaxResiduals;
  call.require(residuals.size() <= most, "residuals must hold at most ", most, " tensors in one pass");
  Forward params{operands.params};
  params.input = operands.read("input", input, params.shape);
  for (const Tensor& residual : residuals) {
    const int i = params.residual_count++;
    params.residuals[i] = operands.read_residual("residuals[" + std::to_string(i) + "]", residual);
  }
  Tensor output = operands.empty(params.shape.pooled(params.pool));
  params.output = output.data_ptr();
  if (output.numel() > 0) run(params, call);
  return output;
}
FASTDET_OP(conv_epilogue);

std::tuple<Tensor, Tensor, Tensor, Tensor> conv_epilogue_backward(Tensor grad, Optional input, Optional output,
                                                                  Optional bias, Optional weight, Optional mean,
                                                                  Optional variance, double eps, bool relu,
                                                                  int64_t pool, bool wants_sum, bool wants_affine) {
  Call call("conv_epilogue_backward", grad);
  const bool needs_input = pool || (weight && wants_affine), needs_output = relu && !pool;
  call.require(input.has_value() == needs_input, "input must be given for a pool or a norm's gradients, and only then");
  call.require(output.has_value() == needs_output, "output must be given for a ReLU with no pool, and only then");
  call.require(!pool || !wants_sum, "a pool has no residuals");
  Operands operands(call,
                    input    ? "input"
                    : output ? "output"
                             : "grad",
                    input.value_or(output.value_or(grad)), relu, pool);
  operands.read_affine(bias, weight, mean, variance, eps);
  Backward params{operands.params};
  params.grad = operands.read("grad", grad, params.shape.pooled(params.pool));
  if (input) params.input = operands.read("input", *input, params.shape);
  if (output) params.output = operands.read("output", *output, params.shape);

  const auto column = [&](bool wanted) {
    return call.empty({wanted ? params.shape.channels : 0}, math_dtype(params.dtype));
  };
  Tensor grad_input = operands.empty(params.shape);
  Tensor grad_sum = wants_sum ? operands.empty(params.shape) : call.empty({0}, params.dtype);
  Tensor grad_bias = column(wants_affine), grad_weight = column(wants_affine && weight);
  const auto target = [](const Tensor& tensor) { return tensor.numel() > 0 ? tensor.data_ptr() : nullptr; };
  params.grad_input = target(grad_input), params.grad_sum = target(grad_sum);
  params.grad_bias = target(grad_bias), params.grad_weight = target(grad_weight);
  if (params.grad_input) {
    run(params, call);
  } else {
    torch::stable::zero_(grad_bias), torch::stable::zero_(grad_weight);
  }
  return {grad_input, grad_sum, grad_bias, grad_weight};
}
FASTDET_OP(conv_epilogue_backward);

}  // namespace
}  // namespace fastdet::epilogue
