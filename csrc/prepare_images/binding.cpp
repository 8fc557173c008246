#include <cmath>

#include "common/feature_map_binding.h"
#include "prepare_images/prepare_images.h"

namespace fastdet::preparation {
namespace {

constexpr int kMaxSteps = 1024;

Normalization<double> normalization_of(const Call& call, const std::vector<double>& mean,
                                       const std::vector<double>& deviation) {
  call.require(mean.size() == kColours && deviation.size() == kColours, "mean and std must have 3 values each");
  Normalization<double> result;
  for (int c = 0; c < kColours; ++c) {
    call.require(std::isfinite(mean[c]), "mean must be finite, got ", mean[c]);
    call.require(std::isfinite(deviation[c]) && deviation[c] != 0, "std must be finite and not 0, got ", deviation[c]);
    result.scale[c] = 1 / (255 * deviation[c]), result.shift[c] = -mean[c] / deviation[c];
  }
  return result;
}

Jitter jitter_of(Call& call, const std::optional<Tensor>& steps, const std::optional<Tensor>& regions, int64_t images) {
  call.require(steps || !regions, "color_regions needs color_steps");
  if (!steps) return {};
  call.require_shape("color_steps", *steps, {images, kAny, Jitter::kStepSize});
  call.require_floating("color_steps", *steps);
  call.require(steps->size(1) <= kMaxSteps, "color_steps must have at most ", kMaxSteps, " steps");
  if (regions) {
    call.require_shape("color_regions", *regions, {images, 4});
    call.require_integer("color_regions", *regions);
  }
  if (steps->numel() == 0) return {};
  return {call.dense(*steps, Dtype::Float).const_data_ptr<float>(),
          regions ? call.dense(*regions, Dtype::Long).const_data_ptr<int64_t>() : nullptr,
          static_cast<int>(steps->size(1))};
}

Tensor prepare_images(std::vector<Tensor> images, std::vector<int64_t> sizes, int64_t height, int64_t width,
                      int64_t channels, std::vector<double> mean, std::vector<double> deviation, Dtype dtype,
                      bool channels_last, std::optional<Tensor> color_steps, std::optional<Tensor> color_regions) {
  FASTDET_CHECK(!images.empty(), "prepare_images: images must hold at least one tensor");
  Call call("prepare_images", images[0]);
  call.require(sizes.size() == 2 * images.size(), "sizes must have a height and a width for each of ", images.size(),
               " images");
  call.require(is_floating(dtype), "dtype must be float16, bfloat16, float32 or float64, got ", dtype_name(dtype));
  call.require(channels >= kColours, "channels must be at least 3, got ", channels);
  require_map_size(call, "the batch", channels, height, width);
  const Normalization<double> normalization = normalization_of(call, mean, deviation);
  const Jitter jitter = jitter_of(call, color_steps, color_regions, images.size());

  std::vector<Image> sources;
  for (size_t i = 0; i < images.size(); ++i) {
    const Tensor& image = images[i];
    const std::string name = "images[" + std::to_string(i) + "]";
    call.require_dtype(name, image, Dtype::Byte);
    call.require_shape(name, image, {kColours, kAny, kAny});
    require_map_size(call, name, kColours, image.size(1), image.size(2));
    call.require(image.numel() > 0, name, " has no pixels");
    const int64_t rows = sizes[2 * i], columns = sizes[2 * i + 1];
    call.require(rows > 0 && columns > 0 && rows <= height && columns <= width, "sizes[", i,
                 "] must be from (1, 1) to ", "the padded size (", height, ", ", width, "), got (", rows, ", ", columns,
                 ")");
    sources.push_back({static_cast<const uint8_t*>(image.const_data_ptr()), image.stride(0), image.stride(1),
                       image.stride(2), static_cast<int>(image.size(1)), static_cast<int>(image.size(2)),
                       static_cast<int>(rows), static_cast<int>(columns)});
  }
  Tensor output = call.empty({static_cast<int64_t>(images.size()), channels, height, width}, dtype,
                             channels_last ? Layout::kChannelsLast : Layout::kContiguous);
  run(Params{dtype, sources, normalization, jitter, map_of(call, "the batch", output)}, call);
  return output;
}
FASTDET_OP(prepare_images);

}  // namespace
}  // namespace fastdet::preparation
