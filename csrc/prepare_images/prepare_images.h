// From uint8 images of different sizes to a network's input: resized, recoloured, normalised and padded.
// The resize is Pillow's and torch's antialiased bilinear one: a triangle filter that widens as the image shrinks.
#pragma once

#include <span>

#include "common/context.h"
#include "common/feature_map.h"
#include "prepare_images/jitter.h"

namespace fastdet::preparation {

// A uint8 [3, height, width] tensor with any strides, and the size that it is resized to.
struct Image {
  const uint8_t* data;
  int64_t channel_stride, row_stride, column_stride;
  int height, width, resized_height, resized_width;
};

// A colour's resized value v, in 0 to 255, becomes v × scale + shift.
template <class Real>
struct Normalization {
  Real scale[kColours], shift[kColours];

  template <class Other>
  Normalization<Other> as() const {
    Normalization<Other> result;
    for (int c = 0; c < kColours; ++c) result.scale[c] = scale[c], result.shift[c] = shift[c];
    return result;
  }
};

struct Params {
  Dtype dtype;
  std::span<const Image> images;
  Normalization<double> normalization;
  Jitter jitter;
  FeatureMap output;  // dense. Whatever lies past an image's size or past the colours becomes zero
};

void run(const Params& params, Context& context);

// The source pixels [first, end) that one output pixel reads along one axis, and their weights before normalising.
template <class Real>
class Filter {
 public:
  FASTDET_HOST_DEVICE Filter(int output, int size, int resized_size) {
    const Real scale = Real(size) / Real(resized_size), radius = scale > 1 ? scale : 1;
    centre_ = product(scale, output + Real(0.5)), slope_ = 1 / radius;
    const int low = static_cast<int>(centre_ - radius + Real(0.5)),
              high = static_cast<int>(centre_ + radius + Real(0.5));
    first = low > 0 ? low : 0, end = high < size ? high : size;
  }

  FASTDET_HOST_DEVICE Real weight(int pixel) const {
    const Real distance = (pixel + Real(0.5) - centre_) * slope_, weight = 1 - (distance < 0 ? -distance : distance);
    return weight > 0 ? weight : 0;
  }

  FASTDET_HOST_DEVICE Real total() const {
    Real sum = 0;
    for (int pixel = first; pixel < end; ++pixel) sum += weight(pixel);
    return sum;
  }

  int first, end;

 private:
  Real centre_, slope_;
};

}  // namespace fastdet::preparation
