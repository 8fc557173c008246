#include <algorithm>

#include "common/feature_map_binding.h"
#include "roi_align_rotated/roi_align_rotated.h"

namespace fastdet::rotated_roi {
namespace {

constexpr int64_t kMaxRois = 1 << 30;

// Everything but the maps.
Params params_of(Call& call, Dtype dtype, const Tensor& rois, double spatial_scale, int64_t height, int64_t width,
                 int64_t sampling_ratio, bool aligned) {
  call.require_shape("rois", rois, {kAny, 6});
  call.require_floating("rois", rois);
  call.require(rois.size(0) <= kMaxRois, "rois must have at most ", kMaxRois, " rows, got ", rois.size(0));
  call.require(spatial_scale > 0 && std::isfinite(spatial_scale), "spatial_scale must be positive and finite, got ",
               spatial_scale);
  call.require(std::min(height, width) > 0 && std::max(height, width) <= kMaxBins,
               "output_size must have a height and width from 1 to ", kMaxBins, ", got ", height, " and ", width);
  call.require(sampling_ratio <= roi::kMaxSamplingRatio, "sampling_ratio must be at most ", roi::kMaxSamplingRatio,
               ", got ", sampling_ratio);
  return {.dtype = dtype,
          .rois = call.dense(rois, math_dtype(dtype)).const_data_ptr(),
          .scale = spatial_scale,
          .sampling_ratio = static_cast<int>(std::max<int64_t>(sampling_ratio, 0)),
          .aligned = aligned};
}

// The map itself or a dense copy, and its layout.
std::tuple<FeatureMap, Layout> dense_map(Call& call, std::string_view name, const Tensor& tensor) {
  map_of(call, name, tensor);
  const Layout layout = layout_of(std::vector{tensor});
  return {map_of(call, name, call.dense(tensor, tensor.scalar_type(), layout)), layout};
}

Tensor roi_align_rotated(Tensor input, Tensor rois, double spatial_scale, int64_t height, int64_t width,
                         int64_t sampling_ratio, bool aligned) {
  Call call("roi_align_rotated", input);
  const auto [map, layout] = dense_map(call, "input", input);
  Forward params{params_of(call, input.scalar_type(), rois, spatial_scale, height, width, sampling_ratio, aligned)};
  const Tensor output = call.empty({rois.size(0), map.channels, height, width}, params.dtype, layout);
  params.map = map, params.pooled = map_of(call, "the output", output);
  params.map_is_channels_last = params.pooled_is_channels_last = layout == Layout::kChannelsLast;
  if (!params.pooled.is_empty()) run(params, call);
  return output;
}
FASTDET_OP(roi_align_rotated);

Tensor roi_align_rotated_backward(Tensor grad, Tensor rois, double spatial_scale, int64_t batch, int64_t height,
                                  int64_t width, int64_t sampling_ratio, bool aligned, bool channels_last) {
  Call call("roi_align_rotated_backward", grad);
  const auto [pooled, layout] = dense_map(call, "grad", grad);
  Backward params{
      params_of(call, grad.scalar_type(), rois, spatial_scale, pooled.height, pooled.width, sampling_ratio, aligned)};
  call.require_shape("grad", grad, {rois.size(0), kAny, kAny, kAny});
  call.require(batch >= 0, "batch must not be negative, got ", batch);
  require_map_size(call, "the input", pooled.channels, height, width);
  const Tensor gradient = call.empty({batch, pooled.channels, height, width}, params.dtype,
                                     channels_last ? Layout::kChannelsLast : Layout::kContiguous);
  params.map = map_of(call, "the gradient", gradient), params.pooled = pooled;
  params.map_is_channels_last = channels_last, params.pooled_is_channels_last = layout == Layout::kChannelsLast;
  if (!params.map.is_empty()) run(params, call);
  return gradient;
}
FASTDET_OP(roi_align_rotated_backward);

}  // namespace
}  // namespace fastdet::rotated_roi
