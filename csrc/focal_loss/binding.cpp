#include "common/binding.h"

#include <cmath>

#include "common/reduction_binding.h"
#include "focal_loss/focal_loss.h"

namespace fastdet::focal_loss {
namespace {

void add_targets(Call& call, Inputs& in, const Tensor& inputs, const Tensor& targets) {
  call.require(targets.defined(), "targets must be a tensor, got None");
  if (is_floating(targets.scalar_type())) {
    call.require_shape("targets", targets, sizes_of(inputs));
    call.require_dtype("targets", targets, in.dtype);
    in.targets = call.dense(targets, in.dtype).const_data_ptr();
  } else {
    call.require_integer("targets", targets);
    call.require(inputs.dim() > 0, "integer targets need inputs of shape [..., classes], got []");
    call.require_shape("targets", targets, rows_of(inputs));
    in.labels = call.dense(targets, Dtype::Long).const_data_ptr<int64_t>();
  }
}

void add_weight(Call& call, Inputs& in, const Tensor& inputs, const Tensor& weight) {
  const Dtype dtype = math_dtype(in.dtype);
  call.require_dtype("weight", weight, dtype);
  Sizes shape = sizes_of(inputs);
  const bool by_row = !shape.empty() && weight.dim() == inputs.dim() && weight.size(weight.dim() - 1) == 1;
  if (by_row) shape.back() = 1;
  call.require_shape("weight", weight, shape);
  (by_row ? in.row_weights : in.weights) = call.dense(weight, dtype).const_data_ptr();
}

Inputs checked_inputs(Call& call, const Tensor& inputs, const Tensor& targets, double alpha, double gamma,
                      const Reduction& reduction, const std::optional<Tensor>& weight) {
  call.require_floating("inputs", inputs);
  call.require((alpha >= 0 && alpha <= 1) || alpha == -1, "alpha must be from 0 to 1, or -1, got ", alpha);
  call.require(std::isfinite(gamma) && gamma >= 0, "gamma must be finite and not negative, got ", gamma);
  Inputs in{.dtype = inputs.scalar_type(),
            .count = inputs.numel(),
            .classes = 1,
            .alpha = alpha,
            .gamma = gamma,
            .factor = reduction.factor(inputs.numel())};
  add_targets(call, in, inputs, targets);
  if (weight) add_weight(call, in, inputs, *weight);
  if (in.count > 0 && (in.labels || in.row_weights)) {
    const int64_t classes = inputs.size(inputs.dim() - 1);
    call.require(classes <= kMaxClasses, "inputs may have at most ", kMaxClasses, " classes, got ", classes);
    in.classes = classes;
  }
  in.logits = call.dense(inputs, in.dtype).const_data_ptr();
  return in;
}

Tensor sigmoid_focal_loss(Tensor inputs, Tensor targets, double alpha, double gamma, int64_t reduction_number,
                          std::optional<Tensor> weight) {
  Call call("sigmoid_focal_loss", inputs);
  const Reduction reduction(call, reduction_number);
  const Inputs in = checked_inputs(call, inputs, targets, alpha, gamma, reduction, weight);
  const Tensor loss = call.empty(reduction.result_shape(sizes_of(inputs)), math_dtype(in.dtype));
  run(ForwardParams{in, reduction.reduces(), loss.data_ptr()}, call);
  return loss;
}

// Unless it is wanted, the targets' gradient comes back with no elements.
std::tuple<Tensor, Tensor> sigmoid_focal_loss_backward(Tensor grad, Tensor inputs, Tensor targets, double alpha,
                                                       double gamma, int64_t reduction_number,
                                                       std::optional<Tensor> weight, bool wants_targets) {
  Call call("sigmoid_focal_loss_backward", inputs);
  const Reduction reduction(call, reduction_number);
  const Inputs in = checked_inputs(call, inputs, targets, alpha, gamma, reduction, weight);
  const LossGradient given = reduction.checked_gradient(call, grad, sizes_of(inputs), math_dtype(in.dtype));
  const Tensor grad_inputs = call.empty(sizes_of(inputs), in.dtype);
  const Tensor grad_targets = call.empty(wants_targets ? sizes_of(inputs) : Sizes{0}, in.dtype);
  if (in.count > 0) {
    run(BackwardParams{.inputs = in,
                       .grad = given.values,
                       .grad_per_logit = given.per_loss,
                       .grad_logits = grad_inputs.data_ptr(),
                       .grad_targets = wants_targets ? grad_targets.data_ptr() : nullptr},
        call);
  }
  return {grad_inputs, grad_targets};
}

FASTDET_OP(sigmoid_focal_loss);
FASTDET_OP(sigmoid_focal_loss_backward);

}  // namespace
}  // namespace fastdet::focal_loss
