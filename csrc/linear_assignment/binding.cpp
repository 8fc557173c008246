#include "common/binding.h"

#include "linear_assignment/linear_assignment.h"

namespace fastdet::assignment {
namespace {

Tensor linear_assignment(Tensor cost, Tensor counts) {
  Call call("linear_assignment", cost);
  call.require_floating("cost", cost);
  call.require_integer("counts", counts);
  call.require_shape("cost", cost, {kAny, kAny, kAny});
  call.require_shape("counts", counts, {cost.size(0)});
  call.require(cost.size(1) <= kMaxSide && cost.size(2) <= kMaxSide, "cost may have at most ", kMaxSide,
               " queries and boxes, got ", shape_of(cost));

  const Tensor result = call.empty({cost.size(0), cost.size(2)}, Dtype::Long);
  if (result.numel() == 0) return result;
  const Dtype dtype = math_dtype(cost.scalar_type());
  run(Params{.dtype = dtype,
             .cost = call.dense(cost, dtype).const_data_ptr(),
             .counts = static_cast<const int64_t*>(call.dense(counts, Dtype::Long).const_data_ptr()),
             .problems = cost.size(0),
             .queries = static_cast<int>(cost.size(1)),
             .max_boxes = static_cast<int>(cost.size(2)),
             .result = static_cast<int64_t*>(result.data_ptr())},
      call);
  return result;
}

FASTDET_OP(linear_assignment);

}  // namespace
}  // namespace fastdet::assignment
