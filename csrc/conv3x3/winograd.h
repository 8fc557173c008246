// Winograd's F(4×4, 3×3): a 4×4 tile of outputs costs 36 products for each pair of channels instead of 144.
//
//   y = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A
//
// The polynomials are evaluated at 0, ±5/8, ±3/2 and ∞, which rounds less than the textbook's ±1 and ±2.
// Each function here is one dimension of a transform, on a vector of channels.
#pragma once

#include <array>

#include "common/simd.h"
#include "conv3x3/conv3x3.h"

namespace fastdet::conv3x3 {

using V = simd::Vec<float>;
template <int N>
using Line = std::array<V, N>;

inline constexpr int kLanes = simd::lanes<float>;
inline constexpr int kPoints = 36;

inline constexpr float kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;
inline constexpr float kScale0 = 1 / (kAA * kBB);
inline constexpr float kScaleA = 1 / (2 * kAA * (kAA - kBB)), kScaleB = 1 / (2 * kBB * (kBB - kAA));

FASTDET_INLINE V add_scaled(V base, float scale, V value) { return simd::fma(simd::broadcast(scale), value, base); }

// Bᵀ
FASTDET_INLINE Line<6> from_pixels(const Line<6>& d) {
  const V even_a = add_scaled(d[4], -kBB, d[2]), odd_a = add_scaled(d[3], -kBB, d[1]);
  const V even_b = add_scaled(d[4], -kAA, d[2]), odd_b = add_scaled(d[3], -kAA, d[1]);
  return {add_scaled(add_scaled(d[4], -kAA - kBB, d[2]), kAA * kBB, d[0]),
          add_scaled(even_a, kA, odd_a),
          add_scaled(even_a, -kA, odd_a),
          add_scaled(even_b, kB, odd_b),
          add_scaled(even_b, -kB, odd_b),
          add_scaled(add_scaled(d[5], -kAA - kBB, d[3]), kAA * kBB, d[1])};
}

inline constexpr float kG[6][3] = {{kScale0, 0, 0},
                                   {kScaleA, kScaleA * kA, kScaleA * kAA},
                                   {kScaleA, -kScaleA * kA, kScaleA * kAA},
                                   {kScaleB, kScaleB * kB, kScaleB * kBB},
                                   {kScaleB, -kScaleB * kB, kScaleB * kBB},
                                   {0, 0, 1}};

// G
FASTDET_INLINE Line<6> from_taps(const Line<3>& g) {
  const V even_a = add_scaled(kG[1][0] * g[0], kG[1][2], g[2]), even_b = add_scaled(kG[3][0] * g[0], kG[3][2], g[2]);
  return {kG[0][0] * g[0],
          add_scaled(even_a, kG[1][1], g[1]),
          add_scaled(even_a, kG[2][1], g[1]),
          add_scaled(even_b, kG[3][1], g[1]),
          add_scaled(even_b, kG[4][1], g[1]),
          g[2]};
}

// Gᵀ
FASTDET_INLINE Line<3> to_taps(const Line<6>& u) {
  const V sum_a = u[1] + u[2], sum_b = u[3] + u[4];
  return {add_scaled(add_scaled(kG[0][0] * u[0], kG[1][0], sum_a), kG[3][0], sum_b),
          add_scaled(kG[1][1] * (u[1] - u[2]), kG[3][1], u[3] - u[4]),
          add_scaled(add_scaled(u[5], kG[1][2], sum_a), kG[3][2], sum_b)};
}

// Aᵀ
FASTDET_INLINE Line<4> to_outputs(const Line<6>& m) {
  const V sum_a = m[1] + m[2], difference_a = m[1] - m[2], sum_b = m[3] + m[4], difference_b = m[3] - m[4];
  return {m[0] + sum_a + sum_b, add_scaled(kA * difference_a, kB, difference_b), add_scaled(kAA * sum_a, kBB, sum_b),
          add_scaled(add_scaled(m[5], kA * kAA, difference_a), kB * kBB, difference_b)};
}

// A
FASTDET_INLINE Line<6> from_outputs(const Line<4>& y) {
  const V even_a = add_scaled(y[0], kAA, y[2]), odd_a = add_scaled(y[1], kAA, y[3]);
  const V even_b = add_scaled(y[0], kBB, y[2]), odd_b = add_scaled(y[1], kBB, y[3]);
  return {y[0],
          add_scaled(even_a, kA, odd_a),
          add_scaled(even_a, -kA, odd_a),
          add_scaled(even_b, kB, odd_b),
          add_scaled(even_b, -kB, odd_b),
          y[3]};
}

// Applies `Step` along both dimensions of the square `read(row, column)`, into `write(row, column, value)`.
template <int In, int Out, Line<Out> (*Step)(const Line<In>&), class Read, class Write>
FASTDET_INLINE void transform(const Read& read, const Write& write) {
  Line<Out> rows[In];
#pragma GCC unroll 6
  for (int row = 0; row < In; ++row) {
    Line<In> line;
#pragma GCC unroll 6
    for (int column = 0; column < In; ++column) line[column] = read(row, column);
    rows[row] = Step(line);
  }
#pragma GCC unroll 6
  for (int column = 0; column < Out; ++column) {
    Line<In> line;
#pragma GCC unroll 6
    for (int row = 0; row < In; ++row) line[row] = rows[row][column];
    const Line<Out> result = Step(line);
#pragma GCC unroll 6
    for (int row = 0; row < Out; ++row) write(row, column, result[row]);
  }
}

inline int64_t tile_count(const Shape& shape) {
  return shape.batch * ceil_div(shape.height, 4) * ceil_div(shape.width, 4);
}

// The square of pixels that a tile writes (Size 4) or reads (Size 6).
template <int Size>
struct Patch {
  Patch(const Shape& shape, int64_t tile) : shape(shape) {
    const int64_t across = ceil_div(shape.width, 4), down = ceil_div(shape.height, 4), halo = (Size - 4) / 2;
    top = tile / across % down * 4 - halo;
    left = tile % across * 4 - halo;
    origin = (tile / across / down * shape.height + top) * shape.width + left;
  }

  bool contains(int row, int column) const {
    return top + row >= 0 && top + row < shape.height && left + column >= 0 && left + column < shape.width;
  }
  bool is_whole() const { return contains(0, 0) && contains(Size - 1, Size - 1); }
  int64_t pixel(int row, int column) const { return origin + row * shape.width + column; }

  const Shape shape;
  int64_t top, left, origin;
};

// Transforms channels [first, last) of one tile of `map`. Point p's values go to `target + p × point_stride`, rounded
// up to whole vectors with zeros.
template <int Size, Line<6> (*Step)(const Line<Size>&)>
void transform_tile(const Patch<Size> patch, const float* map, int64_t channels, int64_t first, int64_t last,
                    float* target, int64_t point_stride) {
  const bool whole = patch.is_whole();
  for (int64_t channel = first; channel < last; channel += kLanes, target += kLanes) {
    const auto at = [&](int row, int column) { return map + patch.pixel(row, column) * channels + channel; };
    const auto write = [&](int row, int column, V value) {
      simd::store(target + (row * 6 + column) * point_stride, value);
    };
    if (whole && channel + kLanes <= last) {
      transform<Size, 6, Step>([&](int row, int column) { return simd::load(at(row, column)); }, write);
    } else {
      V edge[Size][Size];
      for (int row = 0; row < Size; ++row) {
        for (int column = 0; column < Size; ++column) {
          edge[row][column] = patch.contains(row, column) ? simd::load(at(row, column), last - channel) : V{};
        }
      }
      transform<Size, 6, Step>([&](int row, int column) { return edge[row][column]; }, write);
    }
  }
}

}  // namespace fastdet::conv3x3
