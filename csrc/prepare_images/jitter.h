// Colour augmentation, as a few steps for each image. `V` is a number or, on the CPU, a vector of them.
#pragma once

#include "common/scalar.h"

namespace fastdet::preparation {

inline constexpr int kColours = 3;

struct Jitter {
  static constexpr int kStepSize = 13;  // a 3 × 4 affine map of RGB in 0 to 1, and then a turn of the hue

  const float* steps;      // [images, count, kStepSize], or null for none
  const int64_t* regions;  // [images, 4]: the (x1, y1, x2, y2) within which they apply, or null for everywhere
  int count;

  FASTDET_HOST_DEVICE Jitter from(int64_t image) const {
    return steps ? Jitter{steps + image * count * kStepSize, regions ? regions + image * 4 : nullptr, count} : *this;
  }

  // Whether the first image's region holds this column (axis 0) or row (axis 1).
  FASTDET_HOST_DEVICE bool covers(int axis, int at) const {
    return steps && (!regions || (regions[axis] <= at && at < regions[axis + 2]));
  }

  // Changes a colour of the first image, which is in 0 to 255.
  template <class Real, class V>
  FASTDET_HOST_DEVICE void apply(V (&rgb)[kColours]) const {
    for (const float* step = steps; step < steps + count * kStepSize; step += kStepSize) {
      const V r = rgb[0], g = rgb[1], b = rgb[2];
      for (int c = 0; c < kColours; ++c) {
        const float* row = step + 4 * c;
        rgb[c] = clamped<Real>(r * Real(row[0]) + g * Real(row[1]) + b * Real(row[2]) + Real(row[3]) * 255, 255);
      }
      if (step[kStepSize - 1] != 0) turn_hue(rgb, Real(step[kStepSize - 1]));
    }
  }

 private:
  template <class Real, class V>
  static FASTDET_HOST_DEVICE V clamped(V value, Real high) {
    return value > high ? V{} + high : value > 0 ? value : V{};
  }

  // HSV's hue moves by -0.5 to 0.5 `turns`. Its saturation and value, which are the least and greatest colour, stay.
  template <class Real, class V>
  static FASTDET_HOST_DEVICE void turn_hue(V (&rgb)[kColours], Real turns) {
    const V r = rgb[0], g = rgb[1], b = rgb[2], more = r > g ? r : g, less = r > g ? g : r;
    const V most = more > b ? more : b, range = most - (less < b ? less : b);
    const V rise = most == r ? g - b : most == g ? b - r + 2 * range : r - g + 4 * range;
    const V sixths = rise / (range > 0 ? range : V{} + 1) + 6 * turns;
    for (int c = 0; c < kColours; ++c) {
      V place = sixths + Real(5 - 2 * c);  // from -3 to 13
      place = place < 0 ? place + 6 : place >= 12 ? place - 12 : place >= 6 ? place - 6 : place;
      rgb[c] = most - range * clamped<Real>(place < 2 ? place : 4 - place, 1);
    }
  }
};

}  // namespace fastdet::preparation
