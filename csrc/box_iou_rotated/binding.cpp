#include "common/binding.h"

#include <functional>
#include <numeric>

#include "box_iou_rotated/box_iou_rotated.h"

namespace fastdet::rotated {
namespace {

Lists checked_lists(Call& call, const Tensor& boxes1, const Tensor& boxes2, int64_t kind, double eps,
                    double added_variance) {
  const Dtype dtype = math_dtype(boxes1.scalar_type());
  call.require_dtype("boxes1", boxes1, dtype);
  call.require_dtype("boxes2", boxes2, dtype);
  const int64_t list = boxes1.dim() - 2;
  call.require(list >= 0 && boxes1.size(list + 1) == 5, "boxes1 must have shape [..., N, 5], got ", shape_of(boxes1));
  Sizes shape = sizes_of(boxes1);
  shape[list] = kAny;
  call.require_shape("boxes2", boxes2, shape);
  call.require(kind == 0 || kind == 1, "kind must be 0 or 1, got ", kind);
  call.require(eps >= 0 && eps < 1, "eps must be from 0 to below 1, got ", eps);
  call.require(added_variance >= 0 && added_variance < kLimit, "added_variance must be from 0 to below 2^30, got ",
               added_variance);
  return {.settings = {dtype, Kind(kind), eps, added_variance},
          .boxes1 = call.dense(boxes1, dtype).const_data_ptr(),
          .boxes2 = call.dense(boxes2, dtype).const_data_ptr(),
          .batch = std::accumulate(shape.begin(), shape.begin() + list, int64_t{1}, std::multiplies{}),
          .rows = boxes1.size(list),
          .columns = boxes2.size(list)};
}

Sizes pairs_of(const Tensor& boxes1, const Lists& lists) {
  Sizes shape = sizes_of(boxes1);
  shape.back() = lists.columns;
  return shape;
}

Tensor box_iou_rotated(Tensor boxes1, Tensor boxes2, int64_t kind, double eps, double added_variance) {
  Call call("box_iou_rotated", boxes1);
  const Lists lists = checked_lists(call, boxes1, boxes2, kind, eps, added_variance);
  const Tensor overlaps = call.empty(pairs_of(boxes1, lists), lists.settings.dtype);
  if (overlaps.numel() > 0) run(ForwardParams{lists, overlaps.data_ptr()}, call);
  return overlaps;
}

// A gradient that is not wanted comes back with no elements.
std::tuple<Tensor, Tensor> box_iou_rotated_backward(Tensor grad, Tensor boxes1, Tensor boxes2, int64_t kind, double eps,
                                                    double added_variance, bool wants1, bool wants2) {
  Call call("box_iou_rotated_backward", boxes1);
  const Lists lists = checked_lists(call, boxes1, boxes2, kind, eps, added_variance);
  const auto& [settings, first, second, batch, rows, columns] = lists;
  call.require(settings.kind == Kind::kProbIou,
               "the IoU of polygons has no gradient here; use kind='probiou', or fastdet.ops.reference");
  call.require_dtype("grad", grad, settings.dtype);
  call.require_shape("grad", grad, pairs_of(boxes1, lists));
  const void* given = call.dense(grad, settings.dtype).const_data_ptr();
  const Tensor grad1 = call.empty(wants1 ? sizes_of(boxes1) : Sizes{0}, settings.dtype);
  const Tensor grad2 = call.empty(wants2 ? sizes_of(boxes2) : Sizes{0}, settings.dtype);
  if (grad1.numel() > 0) {
    run(BackwardParams{settings, first, second, batch, rows, columns, given, columns, 1, grad1.data_ptr()}, call);
  }
  if (grad2.numel() > 0) {
    run(BackwardParams{settings, second, first, batch, columns, rows, given, 1, columns, grad2.data_ptr()}, call);
  }
  return {grad1, grad2};
}

FASTDET_OP(box_iou_rotated);
FASTDET_OP(box_iou_rotated_backward);

}  // namespace
}  // namespace fastdet::rotated
