#include "common/feature_map_binding.h"
#include "upsample_concat/upsample_concat.h"

namespace fastdet::upsample {
namespace {

Tensor upsample_concat(std::vector<Tensor> tensors, int64_t height, int64_t width, bool align_corners) {
  FASTDET_CHECK(!tensors.empty(), "upsample_concat: tensors must hold at least one tensor");
  Call call("upsample_concat", tensors[0]);
  const int64_t batch = map_of(call, "tensors[0]", tensors[0]).batch;
  const Dtype dtype = tensors[0].scalar_type();
  std::vector<Part> parts;
  int64_t channels = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::string name = "tensors[" + std::to_string(i) + "]";
    call.require_shape(name, tensors[i], {batch, kAny, kAny, kAny});
    call.require_dtype(name, tensors[i], dtype);
    const FeatureMap map = map_of(call, name, tensors[i]);
    call.require(map.pixels() > 0 || batch == 0 || map.channels == 0 || height == 0 || width == 0, name,
                 " has no pixels, so it cannot be resized to ", height, " by ", width);
    if (map.channels > 0) parts.push_back({map, static_cast<int>(channels)});
    channels += map.channels;
  }
  require_map_size(call, "the output size", channels, height, width);

  const Layout layout = layout_of(tensors);
  Tensor output = call.empty({batch, channels, height, width}, dtype, layout);
  const FeatureMap joined = map_of(call, "the output", output);
  if (!joined.is_empty()) run(Forward{{dtype, parts, joined, align_corners, layout == Layout::kChannelsLast}}, call);
  return output;
}
FASTDET_OP(upsample_concat);

std::vector<Tensor> upsample_concat_backward(Tensor grad, std::vector<int64_t> slices, bool align_corners) {
  Call call("upsample_concat_backward", grad);
  const FeatureMap joined = map_of(call, "grad", grad);
  call.require(slices.size() % 4 == 0, "slices must hold four numbers for each tensor, got ", slices.size());
  const Layout layout = layout_of(std::vector{grad});
  Backward params{{grad.scalar_type(), {}, joined, align_corners, layout == Layout::kChannelsLast}};
  std::vector<Tensor> grads;
  for (size_t i = 0; i < slices.size(); i += 4) {
    const int64_t first = slices[i], channels = slices[i + 1], height = slices[i + 2], width = slices[i + 3];
    require_map_size(call, "each of slices", channels, height, width);
    call.require(first >= 0 && first <= joined.channels - channels, "slices must lie within the ", joined.channels,
                 " channels of grad, got ", channels, " from channel ", first);
    grads.push_back(call.empty({joined.batch, channels, height, width}, params.dtype, layout));
    const FeatureMap map = map_of(call, "a gradient", grads.back());
    if (!map.is_empty()) params.parts.push_back({map, static_cast<int>(first)});
  }
  if (!params.parts.empty()) run(params, call);
  return grads;
}
FASTDET_OP(upsample_concat_backward);

}  // namespace
}  // namespace fastdet::upsample
