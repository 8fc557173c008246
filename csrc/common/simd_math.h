// Elementary functions of CPU vectors. Floats take short series, and doubles the C library, lane by lane.
#pragma once

#include <cmath>
#include <numbers>

#include "common/simd.h"

namespace fastdet::simd {

// exp(x) for x ≤ 0, as 2^n × a series in what is left of x. NaN stays NaN.
FASTDET_INLINE Vec<float> exp_to_one(Vec<float> x) {
  constexpr float kRounder = 0x1.8p23f, kLeast = -87;  // adding the first leaves n in the lowest bits
  const auto bounded = greater(broadcast(kLeast), x), shifted = bounded * 1.44269504f + kRounder;
  const auto n = shifted - kRounder, rest = bounded - n * 0.693145752f - n * 1.42860677e-6f;  // ln 2, in two parts
  auto series = broadcast(1.0f / 5040);
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, rest, broadcast(term));
  }
  return x < kLeast ? Vec<float>{} : series * (Vec<float>)(((Vec<uint32_t>)shifted + 127) << 23);
}

FASTDET_INLINE Vec<double> exp_to_one(Vec<double> x) {
  for (int i = 0; i < lanes<double>; ++i) x[i] = std::exp(x[i]);
  return x;
}

// exp(x) for any x. The series holds above 0 too, until 2^n overflows; so floats are infinite from 2.2e38 on.
FASTDET_INLINE Vec<float> exp(Vec<float> x) { return x > 88.3f ? broadcast(INFINITY) : exp_to_one(x); }

FASTDET_INLINE Vec<double> exp(Vec<double> x) { return exp_to_one(x); }

// Folds the angle into ±π/8, where eight terms of the Taylor series are right to 2e-8. Not for (0, 0).
FASTDET_INLINE Vec<float> atan2(Vec<float> y, Vec<float> x) {
  constexpr float kPi = std::numbers::pi_v<float>;
  const Vec<float> across = greater(x, -x), up = greater(y, -y);
  const Vec<float> low = lesser(across, up), high = greater(across, up);
  const auto steep = low > high * (std::numbers::sqrt2_v<float> - 1);
  const Vec<float> t = (steep ? low - high : low) / (steep ? low + high : high), square = t * t;
  Vec<float> series = broadcast(-1.f / 15);
  for (int n = 6; n >= 0; --n) series = fma(series, square, broadcast((n % 2 ? -1.f : 1.f) / (2 * n + 1)));
  Vec<float> angle = steep ? series * t + kPi / 4 : series * t;
  angle = up > across ? kPi / 2 - angle : angle;
  angle = x < 0 ? kPi - angle : angle;
  return y < 0 ? -angle : angle;
}

FASTDET_INLINE Vec<double> atan2(Vec<double> y, Vec<double> x) {
  for (int i = 0; i < lanes<double>; ++i) y[i] = std::atan2(y[i], x[i]);
  return y;
}

}  // namespace fastdet::simd
