#include "common/binding.h"

#include "deformable_attention/deformable_attention.h"

namespace fastdet::attention {
namespace {

constexpr int64_t kMaxSide = 1 << 22;  // beyond it, fp32 cannot place a sample between two pixels

void read_levels(const Call& call, const Sizes& shapes, Params& params) {
  int64_t pixels = 0;
  for (int i = 0; i < params.level_count; ++i) {
    const int64_t height = shapes[2 * i], width = shapes[2 * i + 1];
    call.require(height >= 0 && width >= 0 && height <= kMaxSide && width <= kMaxSide,
                 "each side in shapes must be from 0 to ", kMaxSide, ", got (", height, ", ", width, ")");
    if (height * width > 0) params.levels[i] = {int(height), int(width), int(pixels)};
    pixels += height * width;
  }
  call.require(pixels == params.pixels, "shapes hold ", pixels, " pixels in all, but value has ", params.pixels);
}

Params read_inputs(Call& call, const Tensor& value, const Sizes& shapes, const Tensor& locations,
                   const Tensor& weights) {
  call.require(shapes.size() % 2 == 0, "shapes must hold two numbers for each level, got ", shapes.size());
  const int64_t levels = shapes.size() / 2;
  call.require(levels <= kMaxLevels, "shapes must hold at most ", kMaxLevels, " levels, got ", levels);
  call.require_shape("value", value, {kAny, kAny, kAny, kAny});
  call.require_floating("value", value);
  const int64_t batch = value.size(0), pixels = value.size(1), heads = value.size(2), channels = value.size(3);
  call.require_shape("locations", locations, {batch, kAny, heads, levels, kAny, 2});
  const int64_t queries = locations.size(1), points = locations.size(4);
  call.require_shape("weights", weights, {batch, queries, heads, levels, points});
  const Dtype dtype = value.scalar_type(), real = math_dtype(dtype);
  call.require_dtype("locations", locations, real);
  call.require_dtype("weights", weights, real);

  const auto require_small = [&](const char* name, const Sizes& sizes) {
    double count = 1;
    for (const int64_t size : sizes) count *= std::max<int64_t>(size, 1);
    call.require(count <= kMaxPerImage, name, " must have at most ", kMaxPerImage, " elements for each image");
  };
  require_small("value", {pixels, heads, channels});
  require_small("locations", {queries, heads, levels, points, 2});
  require_small("the result", {queries, heads, channels});

  Params params{dtype,        nullptr,    nullptr,       nullptr,     batch,      int(pixels),
                int(queries), int(heads), int(channels), int(levels), int(points)};
  read_levels(call, shapes, params);
  params.value = call.dense(value, dtype).const_data_ptr();
  params.locations = call.dense(locations, real).const_data_ptr();
  params.weights = call.dense(weights, real).const_data_ptr();
  return params;
}

Sizes output_sizes(const Params& params) { return {params.batch, params.queries, params.pixel_stride()}; }

Tensor deformable_attention(Tensor value, Sizes shapes, Tensor locations, Tensor weights) {
  Call call("deformable_attention", value);
  const Params params = read_inputs(call, value, shapes, locations, weights);
  Tensor output = call.empty(output_sizes(params), params.dtype);
  if (value.numel() > 0 && weights.numel() > 0) {
    run(Forward{params, output.data_ptr()}, call);
  } else {
    torch::stable::zero_(output);
  }
  return output;
}
FASTDET_OP(deformable_attention);

std::tuple<Tensor, Tensor, Tensor> deformable_attention_backward(Tensor grad, Tensor value, Sizes shapes,
                                                                 Tensor locations, Tensor weights, bool wants_value) {
  Call call("deformable_attention_backward", grad);
  const Params params = read_inputs(call, value, shapes, locations, weights);
  call.require_shape("grad", grad, output_sizes(params));
  call.require_floating("grad", grad);
  Tensor grad_value = call.empty(wants_value ? sizes_of(value) : Sizes{0}, params.dtype);
  Tensor grad_locations = call.empty(sizes_of(locations), locations.scalar_type());
  Tensor grad_weights = call.empty(sizes_of(weights), weights.scalar_type());
  if (value.numel() > 0 && weights.numel() > 0) {
    run(Backward{params, call.dense(grad, params.dtype).const_data_ptr(), wants_value ? grad_value.data_ptr() : nullptr,
                 grad_locations.data_ptr(), grad_weights.data_ptr()},
        call);
  } else {
    for (Tensor each : {grad_value, grad_locations, grad_weights}) torch::stable::zero_(each);
  }
  return {grad_value, grad_locations, grad_weights};
}
FASTDET_OP(deformable_attention_backward);

}  // namespace
}  // namespace fastdet::attention
