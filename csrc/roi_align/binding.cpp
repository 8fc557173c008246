#include <algorithm>

#include "common/feature_map_binding.h"
#include "roi_align/roi_align.h"

namespace fastdet::roi {
namespace {

constexpr int64_t kMaxRois = 1 << 30;
constexpr int64_t kMaxValuesPerRoi = 1 << 30;

void require_positive(const Call& call, std::string_view name, double value) {
  call.require(value > 0 && std::isfinite(value), name, " must be positive and finite, got ", value);
}

// Everything but the maps.
Params params_of(Call& call, Dtype dtype, std::string_view name, const Tensor& rois, const std::vector<double>& scales,
                 int64_t sampling_ratio, bool aligned, double finest_scale) {
  call.require_shape(name, rois, {kAny, 5});
  call.require_floating(name, rois);
  call.require(rois.size(0) <= kMaxRois, name, " must have at most ", kMaxRois, " rows, got ", rois.size(0));
  call.require(!scales.empty() && scales.size() <= kMaxLevels, "features and scales must have 1 to ", kMaxLevels,
               " levels, got ", scales.size());
  call.require(sampling_ratio <= kMaxSamplingRatio, "sampling_ratio must be at most ", kMaxSamplingRatio, ", got ",
               sampling_ratio);
  require_positive(call, "finest_scale", finest_scale);
  Params params{};
  params.dtype = dtype;
  for (const double scale : scales) {
    require_positive(call, "each of scales", scale);
    params.levels[params.level_count++].scale = scale;
  }
  params.rois = call.dense(rois, math_dtype(dtype)).const_data_ptr();
  params.sampling_ratio = static_cast<int>(std::max<int64_t>(sampling_ratio, 0));
  params.aligned = aligned;
  params.finest_scale = finest_scale;
  return params;
}

void require_bins(const Call& call, std::string_view name, int64_t channels, int64_t height, int64_t width) {
  call.require(height > 0 && width > 0, name, " must have a positive height and width, got ", height, " and ", width);
  require_map_size(call, name, channels, height, width);
  call.require(height * width <= kMaxValuesPerRoi / std::max<int64_t>(channels, 1), name, " must give at most ",
               kMaxValuesPerRoi, " values for each RoI, got ", channels, " by ", height, " by ", width);
}

Tensor pool(Call& call, Params params, int64_t rois, int64_t height, int64_t width, Layout layout) {
  const int channels = params.levels[0].map.channels;
  require_bins(call, "output_size", channels, height, width);
  Tensor output = call.empty({rois, channels, height, width}, params.dtype, layout);
  params.pooled = map_of(call, "the output", output);
  params.channels_last = layout == Layout::kChannelsLast;
  if (!params.pooled.is_empty()) run(Forward{params}, call);
  return output;
}

Tensor roi_align(Tensor input, Tensor boxes, double spatial_scale, int64_t height, int64_t width,
                 int64_t sampling_ratio, bool aligned) {
  Call call("roi_align", input);
  const FeatureMap map = map_of(call, "input", input);
  require_positive(call, "spatial_scale", spatial_scale);
  Params params = params_of(call, input.scalar_type(), "boxes", boxes, {spatial_scale}, sampling_ratio, aligned, 1);
  params.levels[0].map = map;
  return pool(call, params, boxes.size(0), height, width, layout_of(std::vector{input}));
}
FASTDET_OP(roi_align);

Tensor multiscale_roi_align(std::vector<Tensor> features, Tensor rois, std::vector<double> scales, int64_t height,
                            int64_t width, int64_t sampling_ratio, bool aligned, double finest_scale) {
  FASTDET_CHECK(!features.empty(), "multiscale_roi_align: features must hold at least one tensor");
  Call call("multiscale_roi_align", features[0]);
  const FeatureMap finest = map_of(call, "features[0]", features[0]);
  call.require(scales.size() == features.size(), "scales must hold one number for each of ", features.size(),
               " features, got ", scales.size());
  Params params =
      params_of(call, features[0].scalar_type(), "rois", rois, scales, sampling_ratio, aligned, finest_scale);
  for (int level = 0; level < params.level_count; ++level) {
    const std::string name = "features[" + std::to_string(level) + "]";
    call.require_shape(name, features[level], {finest.batch, finest.channels, kAny, kAny});
    call.require_dtype(name, features[level], params.dtype);
    params.levels[level].map = map_of(call, name, features[level]);
  }
  return pool(call, params, rois.size(0), height, width, layout_of(features));
}
FASTDET_OP(multiscale_roi_align);

std::vector<Tensor> roi_align_backward(Tensor grad, Tensor rois, std::vector<double> scales, int64_t batch,
                                       std::vector<int64_t> sizes, int64_t sampling_ratio, bool aligned,
                                       double finest_scale, bool channels_last) {
  Call call("roi_align_backward", grad);
  const FeatureMap pooled = map_of(call, "grad", grad);
  require_bins(call, "grad", pooled.channels, pooled.height, pooled.width);
  Backward params{params_of(call, grad.scalar_type(), "rois", rois, scales, sampling_ratio, aligned, finest_scale)};
  call.require_shape("grad", grad, {rois.size(0), kAny, kAny, kAny});
  call.require(batch >= 0, "batch must not be negative, got ", batch);
  call.require(sizes.size() == 2 * scales.size(), "sizes must hold a height and width for each of ", scales.size(),
               " scales, got ", sizes.size(), " numbers");
  params.pooled = pooled;
  params.channels_last = channels_last;
  std::vector<Tensor> grads;
  bool has_work = false;
  for (int level = 0; level < params.level_count; ++level) {
    const int64_t height = sizes[2 * level], width = sizes[2 * level + 1];
    require_map_size(call, "each of sizes", pooled.channels, height, width);
    grads.push_back(call.empty({batch, pooled.channels, height, width}, params.dtype,
                               channels_last ? Layout::kChannelsLast : Layout::kContiguous));
    params.levels[level].map = map_of(call, "a gradient", grads.back());
    has_work |= !params.levels[level].map.is_empty();
  }
  if (has_work) run(params, call);
  return grads;
}
FASTDET_OP(roi_align_backward);

}  // namespace
}  // namespace fastdet::roi
