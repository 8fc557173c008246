#include "common/binding.h"

#include <cmath>
#include <functional>
#include <numeric>

#include "box_iou/box_iou.h"

namespace fastdet::box_iou {
namespace {

Lists checked_lists(Call& call, const Tensor& boxes1, const Tensor& boxes2, int64_t kind, double eps) {
  const Dtype dtype = math_dtype(boxes1.scalar_type());
  call.require_dtype("boxes1", boxes1, dtype);
  call.require_dtype("boxes2", boxes2, dtype);
  const int64_t list = boxes1.dim() - 2;
  call.require(list >= 0 && boxes1.size(list + 1) == 4, "boxes1 must have shape [..., N, 4], got ", shape_of(boxes1));
  Sizes shape = sizes_of(boxes1);
  shape[list] = kAny;
  call.require_shape("boxes2", boxes2, shape);
  call.require(kind >= overlap::kIou && kind <= overlap::kComplete, "kind must be from 0 to 3, got ", kind);
  call.require(std::isfinite(eps) && eps >= 0, "eps must be finite and not negative, got ", eps);
  return {.kind = static_cast<Kind>(kind),
          .dtype = dtype,
          .boxes1 = call.dense(boxes1, dtype).const_data_ptr(),
          .boxes2 = call.dense(boxes2, dtype).const_data_ptr(),
          .batch = std::accumulate(shape.begin(), shape.begin() + list, int64_t{1}, std::multiplies{}),
          .rows = boxes1.size(list),
          .columns = boxes2.size(list),
          .eps = eps};
}

Sizes pairs_of(const Tensor& boxes1, const Lists& lists) {
  Sizes shape = sizes_of(boxes1);
  shape.back() = lists.columns;
  return shape;
}

Tensor box_iou(Tensor boxes1, Tensor boxes2, int64_t kind, double eps) {
  Call call("box_iou", boxes1);
  const Lists lists = checked_lists(call, boxes1, boxes2, kind, eps);
  const Tensor overlaps = call.empty(pairs_of(boxes1, lists), lists.dtype);
  if (overlaps.numel() > 0) run(ForwardParams{lists, overlaps.data_ptr()}, call);
  return overlaps;
}

// A gradient that is not wanted comes back with no elements.
std::tuple<Tensor, Tensor> box_iou_backward(Tensor grad, Tensor boxes1, Tensor boxes2, int64_t kind, double eps,
                                            bool wants1, bool wants2) {
  Call call("box_iou_backward", boxes1);
  const Lists lists = checked_lists(call, boxes1, boxes2, kind, eps);
  call.require_dtype("grad", grad, lists.dtype);
  call.require_shape("grad", grad, pairs_of(boxes1, lists));
  const Tensor grad1 = call.empty(wants1 ? sizes_of(boxes1) : Sizes{0}, lists.dtype);
  const Tensor grad2 = call.empty(wants2 ? sizes_of(boxes2) : Sizes{0}, lists.dtype);
  const auto target = [](const Tensor& tensor) { return tensor.numel() > 0 ? tensor.data_ptr() : nullptr; };
  run(BackwardParams{lists, call.dense(grad, lists.dtype).const_data_ptr(), target(grad1), target(grad2)}, call);
  return {grad1, grad2};
}

FASTDET_OP(box_iou);
FASTDET_OP(box_iou_backward);

}  // namespace
}  // namespace fastdet::box_iou
