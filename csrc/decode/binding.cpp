#include "common/binding.h"

#include "decode/decode.h"

namespace fastdet::decoding {
namespace {

Tensor decode(const char* op, const std::optional<Tensor>& grad, const Tensor& deltas, const Tensor& priors,
              const std::optional<Tensor>& image_sizes, double centre_std, double size_std, double min_log_scale,
              double max_log_scale) {
  Call call(op, deltas);
  call.require_shape("deltas", deltas, {kAny, kAny, 4});
  call.require_floating("deltas", deltas);
  const int64_t images = deltas.size(0), count = deltas.size(1);
  const Dtype math = math_dtype(deltas.scalar_type());
  call.require_floating("priors", priors);
  call.require_shape("priors", priors, priors.dim() > 2 ? Sizes{images, count, 4} : Sizes{count, 4});
  if (image_sizes) {
    call.require_shape("image_sizes", *image_sizes, {images, 2});
    call.require_integer("image_sizes", *image_sizes);
  }
  if (grad) call.require_shape("grad", *grad, {images, count, 4});
  Tensor result = call.empty({images, count, 4}, math);
  if (result.numel() == 0) return result;
  run(Params{deltas.scalar_type(), deltas.const_data_ptr(), deltas.stride(0), deltas.stride(1), deltas.stride(2),
             call.dense(priors, math).const_data_ptr(), priors.dim() > 2,
             image_sizes ? call.dense(*image_sizes, Dtype::Long).const_data_ptr<int64_t>() : nullptr, images, count,
             centre_std, size_std, min_log_scale, max_log_scale,
             grad ? call.dense(*grad, math).const_data_ptr() : nullptr, result.data_ptr()},
      call);
  return result;
}

Tensor decode_boxes(Tensor deltas, Tensor priors, std::optional<Tensor> image_sizes, double centre_std, double size_std,
                    double min_log_scale, double max_log_scale) {
  return decode("decode_boxes", {}, deltas, priors, image_sizes, centre_std, size_std, min_log_scale, max_log_scale);
}
FASTDET_OP(decode_boxes);

Tensor decode_boxes_backward(Tensor grad, Tensor deltas, Tensor priors, std::optional<Tensor> image_sizes,
                             double centre_std, double size_std, double min_log_scale, double max_log_scale) {
  return decode("decode_boxes_backward", grad, deltas, priors, image_sizes, centre_std, size_std, min_log_scale,
                max_log_scale);
}
FASTDET_OP(decode_boxes_backward);

}  // namespace
}  // namespace fastdet::decoding
