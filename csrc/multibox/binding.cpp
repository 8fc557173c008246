#include "common/binding.h"

#include "multibox/multibox.h"

namespace fastdet::multibox {
namespace {

constexpr int64_t kMaxClasses = 1 << 24;

Inputs checked_inputs(Call& call, const Tensor& deltas, const Tensor& logits, const Tensor& priors,
                      const Tensor& gt_boxes, const Tensor& gt_labels, const Tensor& matches, double centre_std,
                      double size_std) {
  const Dtype dtype = math_dtype(deltas.scalar_type());
  call.require_dtype("deltas", deltas, dtype);
  call.require_dtype("logits", logits, dtype);
  call.require_floating("priors", priors);
  call.require_floating("gt_boxes", gt_boxes);
  call.require_integer("gt_labels", gt_labels);
  call.require_integer("matches", matches);
  call.require_shape("deltas", deltas, {kAny, kAny, 4});
  const int64_t images = deltas.size(0), prior_count = deltas.size(1);
  call.require_shape("logits", logits, {images, prior_count, kAny});
  call.require_shape("priors", priors, {prior_count, 4});
  call.require_shape("gt_boxes", gt_boxes, {images, kAny, 4});
  call.require_shape("gt_labels", gt_labels, {images, gt_boxes.size(1)});
  call.require_shape("matches", matches, {images, prior_count});
  const int64_t classes = logits.size(2);
  call.require(classes >= 1 && classes <= kMaxClasses, "logits must have 1 to ", kMaxClasses, " columns, got ",
               classes);
  call.require(centre_std > 0 && size_std > 0, "stds must be positive, got ", centre_std, " and ", size_std);
  return {.dtype = dtype,
          .deltas = call.dense(deltas, dtype).const_data_ptr(),
          .logits = call.dense(logits, dtype).const_data_ptr(),
          .priors = call.dense(priors, dtype).const_data_ptr(),
          .boxes = call.dense(gt_boxes, dtype).const_data_ptr(),
          .labels = static_cast<const int64_t*>(call.dense(gt_labels, Dtype::Long).const_data_ptr()),
          .matches = static_cast<const int64_t*>(call.dense(matches, Dtype::Long).const_data_ptr()),
          .rows = images * prior_count,
          .prior_count = prior_count,
          .max_boxes = gt_boxes.size(1),
          .classes = static_cast<int>(classes),
          .centre_std = centre_std,
          .size_std = size_std};
}

std::tuple<Tensor, Tensor> multibox_losses(Tensor deltas, Tensor logits, Tensor priors, Tensor gt_boxes,
                                           Tensor gt_labels, Tensor matches, double centre_std, double size_std) {
  Call call("multibox_losses", deltas);
  const Inputs in = checked_inputs(call, deltas, logits, priors, gt_boxes, gt_labels, matches, centre_std, size_std);
  const Tensor class_losses = call.empty(sizes_of(matches), in.dtype);
  const Tensor box_losses = call.empty(sizes_of(matches), in.dtype);
  if (in.rows > 0) run(ForwardParams{in, class_losses.data_ptr(), box_losses.data_ptr()}, call);
  return {class_losses, box_losses};
}

std::tuple<Tensor, Tensor> multibox_losses_backward(Tensor class_grads, Tensor box_grads, Tensor deltas, Tensor logits,
                                                    Tensor priors, Tensor gt_boxes, Tensor gt_labels, Tensor matches,
                                                    double centre_std, double size_std) {
  Call call("multibox_losses_backward", deltas);
  const Inputs in = checked_inputs(call, deltas, logits, priors, gt_boxes, gt_labels, matches, centre_std, size_std);
  const auto checked = [&](const char* name, const Tensor& grads) {
    call.require_dtype(name, grads, in.dtype);
    call.require_shape(name, grads, sizes_of(matches));
    return call.dense(grads, in.dtype).const_data_ptr();
  };
  const Tensor grad_deltas = call.empty(sizes_of(deltas), in.dtype),
               grad_logits = call.empty(sizes_of(logits), in.dtype);
  const BackwardParams params{in, checked("class_grads", class_grads), checked("box_grads", box_grads),
                              grad_deltas.data_ptr(), grad_logits.data_ptr()};
  if (in.rows > 0) run(params, call);
  return {grad_deltas, grad_logits};
}

FASTDET_OP(multibox_losses);
FASTDET_OP(multibox_losses_backward);

}  // namespace
}  // namespace fastdet::multibox
