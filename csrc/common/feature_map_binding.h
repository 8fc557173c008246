// The step from tensors to feature maps.
#pragma once

#include "common/binding.h"
#include "common/feature_map.h"

namespace fastdet {

inline constexpr int kMaxChannels = 1 << 30;

inline void require_map_size(const Call& call, std::string_view name, int64_t channels, int64_t height, int64_t width) {
  call.require(channels >= 0 && channels <= kMaxChannels, name, " must have between 0 and ", kMaxChannels,
               " channels, got ", channels);
  call.require(height >= 0 && height <= kMaxMapSide && width >= 0 && width <= kMaxMapSide, name,
               " must have a height and width between 0 and ", kMaxMapSide, ", got ", height, " and ", width);
}

// Checks that `tensor` is a floating-point [N, C, H, W] of a size that the kernels can index.
inline FeatureMap map_of(const Call& call, std::string_view name, const Tensor& tensor) {
  call.require_shape(name, tensor, {kAny, kAny, kAny, kAny});
  call.require_floating(name, tensor);
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  require_map_size(call, name, sizes[1], sizes[2], sizes[3]);
  // Asking for a mutable pointer would copy an input that shares its storage copy-on-write.
  return {const_cast<void*>(tensor.const_data_ptr()),
          sizes[0],
          static_cast<int>(sizes[1]),
          static_cast<int>(sizes[2]),
          static_cast<int>(sizes[3]),
          strides[0],
          strides[1],
          strides[2],
          strides[3]};
}

// The layout of the first map that has one: a single channel or pixel fits both.
// `is_channels_last` in fastdet/ops/_feature_maps.py follows the same rule.
inline Layout layout_of(const std::vector<Tensor>& maps) {
  for (const Tensor& map : maps) {
    if (map.size(1) > 1 && (map.size(2) > 1 || map.size(3) > 1)) return layout_of(map);
  }
  return Layout::kContiguous;
}

}  // namespace fastdet
