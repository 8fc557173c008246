#include "common/binding.h"

#include <algorithm>
#include <cmath>

#include "ciou/ciou.h"

namespace fastdet::ciou {
namespace {

enum Reduction { kNone, kMean, kSum };  // as fastdet/ops/ciou.py numbers them

// The shape of one value for each box.
Sizes rows_of(const Tensor& boxes) {
  Sizes sizes = sizes_of(boxes);
  sizes.pop_back();
  return sizes;
}

Pairs checked_pairs(Call& call, const Tensor& boxes1, const Tensor& boxes2, int64_t reduction, double eps,
                    const std::optional<Tensor>& weight) {
  const Dtype dtype = math_dtype(boxes1.scalar_type());
  call.require_dtype("boxes1", boxes1, dtype);
  call.require_dtype("boxes2", boxes2, dtype);
  call.require(boxes1.dim() > 0 && boxes1.size(boxes1.dim() - 1) == 4, "boxes1 must have shape [..., 4], got ",
               shape_of(boxes1));
  call.require_shape("boxes2", boxes2, sizes_of(boxes1));
  call.require(reduction >= kNone && reduction <= kSum, "reduction must be from 0 to 2, got ", reduction);
  call.require(std::isfinite(eps) && eps >= 0, "eps must be finite and not negative, got ", eps);
  if (weight) {
    call.require_dtype("weight", *weight, dtype);
    call.require_shape("weight", *weight, rows_of(boxes1));
  }
  const int64_t count = boxes1.numel() / 4;
  return {.dtype = dtype,
          .boxes1 = call.dense(boxes1, dtype).const_data_ptr(),
          .boxes2 = call.dense(boxes2, dtype).const_data_ptr(),
          .weight = weight ? call.dense(*weight, dtype).const_data_ptr() : nullptr,
          .count = count,
          .eps = eps,
          .factor = reduction == kMean ? 1.0 / std::max<int64_t>(count, 1) : 1.0};
}

Tensor complete_box_iou_loss(Tensor boxes1, Tensor boxes2, int64_t reduction, double eps,
                             std::optional<Tensor> weight) {
  Call call("complete_box_iou_loss", boxes1);
  const Pairs pairs = checked_pairs(call, boxes1, boxes2, reduction, eps, weight);
  const Tensor loss = call.empty(reduction == kNone ? rows_of(boxes1) : Sizes{}, pairs.dtype);
  run(ForwardParams{pairs, reduction != kNone, loss.data_ptr()}, call);
  return loss;
}

// A gradient that is not wanted comes back with no elements.
std::tuple<Tensor, Tensor> complete_box_iou_loss_backward(Tensor grad, Tensor boxes1, Tensor boxes2, int64_t reduction,
                                                          double eps, std::optional<Tensor> weight, bool wants1,
                                                          bool wants2) {
  Call call("complete_box_iou_loss_backward", boxes1);
  const Pairs pairs = checked_pairs(call, boxes1, boxes2, reduction, eps, weight);
  call.require_dtype("grad", grad, pairs.dtype);
  call.require_shape("grad", grad, reduction == kNone ? rows_of(boxes1) : Sizes{});

  const Tensor grad1 = call.empty(wants1 ? sizes_of(boxes1) : Sizes{0}, pairs.dtype);
  const Tensor grad2 = call.empty(wants2 ? sizes_of(boxes1) : Sizes{0}, pairs.dtype);
  const auto strides = grad.strides();  // all 0 after a reduction, whether ours or the caller's `.sum()`
  const bool per_pair = std::any_of(strides.begin(), strides.end(), [](int64_t stride) { return stride != 0; });
  run(BackwardParams{.pairs = pairs,
                     .grad = (per_pair ? call.dense(grad, pairs.dtype) : grad).const_data_ptr(),
                     .grad_per_pair = per_pair,
                     .grad1 = wants1 ? grad1.data_ptr() : nullptr,
                     .grad2 = wants2 ? grad2.data_ptr() : nullptr},
      call);
  return {grad1, grad2};
}

FASTDET_OP(complete_box_iou_loss);
FASTDET_OP(complete_box_iou_loss_backward);

}  // namespace
}  // namespace fastdet::ciou
