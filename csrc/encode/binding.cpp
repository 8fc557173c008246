#include "common/binding.h"

#include "encode/encode.h"

namespace fastdet::encoding {
namespace {

Tensor encode_boxes(Tensor boxes, Tensor priors, double centre_std, double size_std) {
  Call call("encode_boxes", boxes);
  call.require_floating("boxes", boxes);
  call.require_floating("priors", priors);
  call.require_shape("boxes", boxes, boxes.dim() > 2 ? Sizes{kAny, kAny, 4} : Sizes{kAny, 4});
  call.require_shape("priors", priors, priors.dim() > 2 ? sizes_of(boxes) : Sizes{boxes.size(boxes.dim() - 2), 4});
  call.require(centre_std > 0 && size_std > 0, "stds must be positive, got ", centre_std, " and ", size_std);
  const Dtype dtype = priors.scalar_type() == Dtype::Double ? Dtype::Double : math_dtype(boxes.scalar_type());
  const Tensor deltas = call.empty(sizes_of(boxes), dtype);
  if (deltas.numel() == 0) return deltas;
  run(Params{dtype, call.dense(boxes, dtype).const_data_ptr(), call.dense(priors, dtype).const_data_ptr(),
             boxes.numel() / priors.numel(), priors.numel() / 4, centre_std, size_std, deltas.data_ptr()},
      call);
  return deltas;
}

FASTDET_OP(encode_boxes);

}  // namespace
}  // namespace fastdet::encoding
