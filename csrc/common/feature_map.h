// Feature maps with any strides, as the ops that resample them see them.
#pragma once

#include "common/scalar.h"

namespace fastdet {

// Up to here, fp32 holds a pixel's centre exactly.
inline constexpr int kMaxMapSide = 1 << 22;

// An [N, C, H, W] tensor. Strides count elements.
struct FeatureMap {
  void* data;
  int64_t batch;
  int channels, height, width;
  int64_t image_stride, channel_stride, row_stride, column_stride;

  template <class T>
  FASTDET_HOST_DEVICE T* at(int64_t image, int64_t channel = 0, int64_t y = 0, int64_t x = 0) const {
    return static_cast<T*>(data) + image * image_stride + channel * channel_stride + y * row_stride + x * column_stride;
  }

  FASTDET_HOST_DEVICE int64_t pixels() const { return int64_t{height} * width; }

  bool is_empty() const { return batch == 0 || channels == 0 || pixels() == 0; }

  // Channels [first, first + count).
  template <class T>
  FeatureMap slice(int first, int count) const {
    FeatureMap part = *this;
    part.data = at<T>(0, first);
    part.channels = count;
    return part;
  }

  // Whether each pixel's channels can be moved in whole, aligned 16-byte packs.
  template <class T>
  bool has_channel_packs() const {
    constexpr int kPack = 16 / sizeof(T);
    return channel_stride == 1 && is_aligned(data) &&
           (channels | image_stride | row_stride | column_stride) % kPack == 0;
  }
};

// One term of a weighted sum along one axis of a map.
template <class Real>
struct Tap {
  int pixel;
  Real weight;
};

}  // namespace fastdet
