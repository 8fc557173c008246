#include "common/binding.h"

#include <cmath>

#include "common/reduction_binding.h"
#include "iou_loss/iou_loss.h"

namespace fastdet::iou_loss {
namespace {

// By kind.
constexpr const char* kOps[] = {nullptr, "generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss"};
constexpr const char* kBackwardOps[] = {nullptr, "generalized_box_iou_loss_backward", "distance_box_iou_loss_backward",
                                        "complete_box_iou_loss_backward"};

Pairs checked_pairs(Call& call, Kind kind, const Tensor& boxes1, const Tensor& boxes2, const Reduction& reduction,
                    double eps, const std::optional<Tensor>& weight) {
  const Dtype dtype = math_dtype(boxes1.scalar_type());
  call.require_dtype("boxes1", boxes1, dtype);
  call.require_dtype("boxes2", boxes2, dtype);
  call.require(boxes1.dim() > 0 && boxes1.size(boxes1.dim() - 1) == 4, "boxes1 must have shape [..., 4], got ",
               shape_of(boxes1));
  call.require_shape("boxes2", boxes2, sizes_of(boxes1));
  call.require(std::isfinite(eps) && eps >= 0, "eps must be finite and not negative, got ", eps);
  if (weight) {
    call.require_dtype("weight", *weight, dtype);
    call.require_shape("weight", *weight, rows_of(boxes1));
  }
  const int64_t count = boxes1.numel() / 4;
  return {.kind = kind,
          .dtype = dtype,
          .boxes1 = call.dense(boxes1, dtype).const_data_ptr(),
          .boxes2 = call.dense(boxes2, dtype).const_data_ptr(),
          .weight = weight ? call.dense(*weight, dtype).const_data_ptr() : nullptr,
          .count = count,
          .eps = eps,
          .factor = reduction.factor(count)};
}

template <Kind K>
Tensor forward(Tensor boxes1, Tensor boxes2, int64_t reduction_number, double eps, std::optional<Tensor> weight) {
  Call call(kOps[K], boxes1);
  const Reduction reduction(call, reduction_number);
  const Pairs pairs = checked_pairs(call, K, boxes1, boxes2, reduction, eps, weight);
  const Tensor loss = call.empty(reduction.result_shape(rows_of(boxes1)), pairs.dtype);
  run(ForwardParams{pairs, reduction.reduces(), loss.data_ptr()}, call);
  return loss;
}

// A gradient that is not wanted comes back with no elements.
template <Kind K>
std::tuple<Tensor, Tensor> backward(Tensor grad, Tensor boxes1, Tensor boxes2, int64_t reduction_number, double eps,
                                    std::optional<Tensor> weight, bool wants1, bool wants2) {
  Call call(kBackwardOps[K], boxes1);
  const Reduction reduction(call, reduction_number);
  const Pairs pairs = checked_pairs(call, K, boxes1, boxes2, reduction, eps, weight);
  const LossGradient given = reduction.checked_gradient(call, grad, rows_of(boxes1), pairs.dtype);
  const Tensor grad1 = call.empty(wants1 ? sizes_of(boxes1) : Sizes{0}, pairs.dtype);
  const Tensor grad2 = call.empty(wants2 ? sizes_of(boxes1) : Sizes{0}, pairs.dtype);
  run(BackwardParams{.pairs = pairs,
                     .grad = given.values,
                     .grad_per_pair = given.per_loss,
                     .grad1 = wants1 ? grad1.data_ptr() : nullptr,
                     .grad2 = wants2 ? grad2.data_ptr() : nullptr},
      call);
  return {grad1, grad2};
}

template <Kind K>
bool offer() {
  kernels().push_back({kOps[K], TORCH_BOX(&forward<K>)});
  kernels().push_back({kBackwardOps[K], TORCH_BOX(&backward<K>)});
  return true;
}

const bool are_listed = offer<overlap::kGeneralized>() && offer<overlap::kDistance>() && offer<overlap::kComplete>();

}  // namespace
}  // namespace fastdet::iou_loss
