// Rotated boxes and their two overlaps: the IoU of the polygons, and ProbIoU. Overlaps are compared with thresholds, so
// these are the operations of fastdet/ops/reference/rotated.py in the same order, and no product is fused into a sum.
//
// An overlap is a class with `shape(box)`, which does the work that belongs to one box, and `value(shape, shape)`.
// Its `Lanes` say whether it works on one pair, or on a CPU vector of pairs (rotated_vectors.h).
#pragma once

#include <cmath>

#include "common/box.h"

namespace fastdet::rotated {

enum class Kind { kPolygon, kProbIou };  // as fastdet/ops/reference/rotated.py numbers them

// The angle is in radians, and turns the x axis towards the y axis.
template <class V>
struct RotatedBox {
  V x, y, width, height, angle;
};

template <class Number>
struct OneLane {
  using T = Number;
  using V = Number;
  using Wide = double;

  static FASTDET_HOST_DEVICE Wide widen(V value) { return value; }
  static FASTDET_HOST_DEVICE V narrow(Wide value) { return static_cast<V>(value); }
  static FASTDET_HOST_DEVICE V sqrt(V value) { return std::sqrt(value); }
};

template <class V>
FASTDET_HOST_DEVICE V magnitude(V value) {
  return greater(value, -value);
}

template <class V>
FASTDET_HOST_DEVICE V dot(V a1, V a2, V b1, V b2) {
  return product(a1, b1) + product(a2, b2);
}

// No fourth power of a smaller number overflows. A box with a larger value, or a NaN, is bad.
inline constexpr float kLimit = 0x1p30f;

// 0, or NaN for a bad box.
template <class T, class V>
FASTDET_HOST_DEVICE V nan_if_bad(const RotatedBox<V>& box) {
  const auto nan = [](V value) { return magnitude(value) < T{kLimit} ? V{} : T(NAN) - V{}; };
  return nan(box.x) + nan(box.y) + nan(box.width) + nan(box.height) + nan(box.angle);
}

template <class V>
struct Direction {
  V cos, sin;
};

// In fp64, for an angle below kLimit. The devices' own functions round differently, and CUDA's need a stack.
template <class Wide>
FASTDET_HOST_DEVICE Direction<Wide> direction_of(Wide angle) {
  const auto times = [](Wide value, double factor) { return product(value, factor - Wide{}); };
  const auto nearest = [](Wide value) { return value + 0x1.8p52 - 0x1.8p52; };
  const Wide half_turns = nearest(times(angle, 0.3183098861837907));
  const Wide rest = angle - times(half_turns, 0x1.921fbp1) - times(half_turns, 0x1.5110b4611a626p-21);  // π, in parts
  const Wide square = product(rest, rest), odd = half_turns - 2 * nearest(0.5 * half_turns), sign = 1 - 2 * odd * odd;
  Wide cos = 1 - Wide{}, sin = cos;
#pragma unroll
  for (int n = 20; n > 0; n -= 2) {  // Taylor's series, right to 2e-17 within a right angle of 0
    cos = 1 - product(cos, times(square, 1.0 / (n * (n - 1))));
    sin = 1 - product(sin, times(square, 1.0 / (n * (n + 1))));
  }
  return {product(sign, cos), product(sign * rest, sin)};
}

// `a` and `b` are the sizes along the box's own axes: half its sides, or its standard deviations.
template <class V, class Angular>
struct alignas(sizeof(Angular) < 16 ? 16 : alignof(Angular)) Shape {
  V x, y, a, b;  // x is NaN for a bad box
  Angular cos, sin;
};

// Upright bounds, in fp32 for any box. They are finite, and so is their area.
inline constexpr float kFar = 1e18f;

// The bounds that reach this far from a centre, and a little more, so that rounding never parts two that should meet.
template <class T, class V>
FASTDET_HOST_DEVICE Box<V> bounds_around(V x, V y, V across, V down) {
  const auto padded = [](V reach, V centre) { return reach * T(1.001) + magnitude(centre) * T(0x1p-21) + T(1e-15); };
  const V far = T{kFar} - V{}, dx = padded(across, x), dy = padded(down, y);
  return {greater(x - dx, -far), greater(y - dy, -far), lesser(x + dx, far), lesser(y + dy, far)};  // NaN becomes far
}

// In the first box's frame, the shared area is the area inside the second box's outline once each point of that outline
// is clamped to the first box. It is a sum over four edges, with no list of vertices and no special case, and it is
// continuous in the boxes, so equal boxes and shared edges are as accurate as any others.
template <class Lanes>
struct Polygon {
  using T = typename Lanes::T;
  using V = typename Lanes::V;
  using Wide = typename Lanes::Wide;
  using Shape = rotated::Shape<V, Wide>;
  static constexpr Kind kKind = Kind::kPolygon;

  FASTDET_HOST_DEVICE Shape shape(const RotatedBox<V>& box) const {
    const auto [cos, sin] = direction_of(Lanes::widen(box.angle));
    const V half = T(0.5) - V{};
    return {box.x + nan_if_bad<T>(box), box.y, magnitude(box.width) * half, magnitude(box.height) * half, cos, sin};
  }

  // Two boxes overlap by no more than `threshold` if their bounds at this scale are apart. A line that parts them has
  // at most (1 - scale) / 2 of either box on its other side.
  static double scale_for(double threshold) {
    const double least = std::fmin(std::fmax(threshold - 1e-4, 0), 1);
    return threshold < 0 ? INFINITY : (1 - least) / (1 + least);
  }

  // A bad box's bounds meet all others.
  FASTDET_HOST_DEVICE Box<V> bounds(const Shape& box, T scale) const {
    const V cos = magnitude(Lanes::narrow(box.cos)), sin = magnitude(Lanes::narrow(box.sin)), nan = box.x * 0;
    return bounds_around<T>(box.x, box.y + nan, scale * (box.a * cos + box.b * sin),
                            scale * (box.a * sin + box.b * cos));
  }

  FASTDET_HOST_DEVICE V value(const Shape& first, const Shape& second) const {
    // The second box's pose in the first one's frame. In fp32 its error would grow with the boxes' aspect ratio.
    const Wide dx = Lanes::widen(second.x) - Lanes::widen(first.x), dy = Lanes::widen(second.y) - Lanes::widen(first.y);
    const V x = Lanes::narrow(dot(first.cos, first.sin, dx, dy)), y = Lanes::narrow(dot(first.cos, -first.sin, dy, dx));
    const V cos = Lanes::narrow(dot(first.cos, first.sin, second.cos, second.sin));
    const V sin = Lanes::narrow(dot(first.cos, -first.sin, second.sin, second.cos));

    const V ax = product(second.a, cos), ay = product(second.a, sin);
    const V bx = -product(second.b, sin), by = product(second.b, cos);
    const V x1 = x + (ax + bx), y1 = y + (ay + by), x2 = x - (ax - bx), y2 = y - (ay - by);
    const V x3 = x - (ax + bx), y3 = y - (ay + by), x4 = x + (ax - bx), y4 = y + (ay - by);
    const V outline = (under_edge(first, x1, y1, x2, y2) + under_edge(first, x3, y3, x4, y4)) +
                      (under_edge(first, x2, y2, x3, y3) + under_edge(first, x4, y4, x1, y1));

    // If one of their four axes separates the boxes, the area is exactly 0, where the sum would leave a rounding error.
    const V c = magnitude(cos), s = magnitude(sin);
    const V gap = greater(greater(magnitude(x) - (first.a + dot(second.a, second.b, c, s)),
                                  magnitude(y) - (first.b + dot(second.a, second.b, s, c))),
                          greater(magnitude(dot(cos, sin, x, y)) - (second.a + dot(first.a, first.b, c, s)),
                                  magnitude(dot(cos, -sin, y, x)) - (second.b + dot(first.a, first.b, s, c))));
    const V area1 = product(4 * first.a, first.b), area2 = product(4 * second.a, second.b);
    const V shared = gap < 0 ? lesser(outline, lesser(area1, area2)) : V{};
    return (shared > 0 ? shared / (area1 + area2 - shared) : V{}) + (first.x * 0 + second.x * 0);
  }

 private:
  static FASTDET_HOST_DEVICE V clamped(V value, V limit) { return lesser(greater(value, -limit), limit); }

  // The integral of clamped x by clamped y along an edge.
  static FASTDET_HOST_DEVICE V under_edge(const Shape& box, V x1, V y1, V x2, V y2) {
    const V one = 1 - V{}, low = clamped(y1, box.b), high = clamped(y2, box.b);
    const auto rises = magnitude(high - low) > T(0x1p-90);
    const V slope = (x2 - x1) / (rises ? y2 - y1 : one);
    const V from = x1 + product(low - y1, slope), to = x2 + product(high - y2, slope);
    const V left = clamped(from, box.a), right = clamped(to, box.a);
    const V lean = ((to - right) - (left - from)) / (left != right ? to - from : one);
    return rises ? product((left + right) + product(right - left, lean), (high - low) * T(0.5)) : V{};
  }
};

// ProbIoU (Llerena et al., 2021): 1 minus the Hellinger distance between the Gaussians that have the boxes' means and
// covariances. The determinants are sums of squares in the boxes' own frames, so nothing cancels for thin or equal
// boxes.
template <class Lanes>
struct ProbIou {
  using T = typename Lanes::T;
  using V = typename Lanes::V;
  using Shape = rotated::Shape<V, V>;
  static constexpr Kind kKind = Kind::kProbIou;

  T eps, added_variance;

  FASTDET_HOST_DEVICE Shape shape(const RotatedBox<V>& box) const {
    const auto [cos, sin] = direction_of(Lanes::widen(box.angle));
    return {box.x + nan_if_bad<T>(box), box.y, deviation(box.width), deviation(box.height), Lanes::narrow(cos),
            Lanes::narrow(sin)};
  }

  // As for polygons. Above the threshold the Bhattacharyya distance is below a limit, and it is at least a quarter of
  // the centres' squared distance along x or y over the sum of the variances there.
  static double scale_for(double threshold) {
    const double least = std::fmin(threshold - 1e-5, 1);
    return least > 0 ? 2 * std::sqrt(0.002 - 1.01 * std::log(least * (2 - least))) : INFINITY;
  }

  // Beside a tiny box's determinant `eps` is not small, so that no distance is safe.
  FASTDET_HOST_DEVICE Box<V> bounds(const Shape& box, T scale) const {
    const V factor = squared(box.a * box.b) > 1000 * eps ? scale - V{} : T(INFINITY) - V{};
    return bounds_around<T>(box.x, box.y, factor * Lanes::sqrt(squared(box.a * box.cos) + squared(box.b * box.sin)),
                            factor * Lanes::sqrt(squared(box.a * box.sin) + squared(box.b * box.cos)));
  }

  FASTDET_HOST_DEVICE V value(const Shape& first, const Shape& second) const {
    const Terms terms(first, second, eps);
    return (terms.joint > kTiny ? greater(1 - terms.hellinger, V{}) : V{}) + (first.x * 0 + second.x * 0);
  }

  // Adds `grad` times the overlap's gradient by `own`, with deviations in the place of sides. The overlap is symmetric,
  // so this serves either box. A pair with a bad box or one with no area adds nothing.
  FASTDET_HOST_DEVICE void add_gradient(RotatedBox<V>& sum, const Shape& own, const Shape& other, V grad) const {
    const Terms t(own, other, eps);
    const V coefficient = (1 - t.lost) / t.root;
    const V counted = own.x * 0 + other.x * 0 == 0 ? (t.joint > kTiny ? coefficient : V{}) : V{};
    const V active = t.squared_distance > eps ? (grad == 0 ? V{} : counted) : V{};
    // Each by_ is twice the derivative of the Bhattacharyya distance.
    const V per_determinant = 1 / (t.determinant + eps), per_joint = 1 / ((t.joint + eps) * t.root * t.root);
    const V by_spread = T(0.5) * per_determinant, by_excess = per_joint - 2 * t.exponent * per_determinant;
    const V by_joint = (eps - t.surplus) * per_joint - 2 * t.exponent * per_determinant;
    const V scale = -grad * coefficient / (2 * t.hellinger), other_area = other.a * other.b;
    const V qu1 = squared(own.b) * t.u1, pv1 = squared(own.a) * t.v1;
    const V qu2 = squared(other.b) * t.u2, pv2 = squared(other.a) * t.v2;
    const V along = t.cos * t.cos * t.aspects, across = t.sin * t.sin * t.crossed;
    const auto add = [&](V& total, V part) { total = active > 0 ? total + scale * part : total; };
    add(sum.x, by_spread * (qu1 * own.cos - pv1 * own.sin + qu2 * other.cos - pv2 * other.sin));
    add(sum.y, by_spread * (qu1 * own.sin + pv1 * own.cos + qu2 * other.sin + pv2 * other.cos));
    add(sum.width, by_spread * own.a * t.v1 * t.v1 + by_joint * 2 * own.b * other_area +
                       by_excess * (t.areas * own.b + along * other.b + across * other.a));
    add(sum.height, by_spread * own.b * t.u1 * t.u1 + by_joint * 2 * own.a * other_area +
                        by_excess * (t.areas * own.a - along * other.a - across * other.b));
    add(sum.angle,
        by_spread * (qu1 * t.v1 - pv1 * t.u1) - by_excess * t.sin * t.cos * (squared(t.crossed) - squared(t.aspects)));
  }

  // The gradient by `box`, from the sum that `add_gradient` made. A bad box gets NaN, unless nothing depends on it.
  FASTDET_HOST_DEVICE RotatedBox<V> gradient(const RotatedBox<V>& sum, const RotatedBox<V>& box, V used) const {
    const V nan = used == 0 ? V{} : nan_if_bad<T>(box);
    const auto by_side = [&](V part, V side) { return part == 0 ? nan : part * (side / (12 * deviation(side))); };
    return {sum.x + nan, sum.y + nan, by_side(sum.width, box.width), by_side(sum.height, box.height), sum.angle + nan};
  }

 private:
  static constexpr T kTiny = 1e-36, kHuge = 1e30;

  static FASTDET_HOST_DEVICE V squared(V value) { return product(value, value); }

  FASTDET_HOST_DEVICE V deviation(V side) const {
    return Lanes::sqrt(product(squared(side), T(1.0 / 12) - V{}) + added_variance);
  }

  // 1 - exp(-x) for x from 0 to 40, alike on every device: a series for x / 32, and five doublings.
  static FASTDET_HOST_DEVICE V one_minus_exp(V x) {
    const V part = x * T(1.0 / 32);
    V series = 1 - V{};
#pragma unroll
    for (int n = sizeof(T) == 4 ? 5 : 11; n > 1; --n) series = 1 - product(series, product(part, T(1.0 / n) - V{}));
    V result = product(series, part);
#pragma unroll
    for (int doubling = 0; doubling < 5; ++doubling) result = product(result, 2 - result);
    return result;
  }

  // The Bhattacharyya coefficient is exp(-exponent) / root.
  struct Terms {
    V u1, v1, u2, v2;           // the centres' offset in each box's frame
    V cos, sin;                 // of the angle between the boxes
    V areas, aspects, crossed;  // how the boxes differ in area, in aspect, and in aspect after a quarter turn
    V joint, determinant;       // 4 √(det Σ1 det Σ2), and det(Σ1 + Σ2)
    V surplus, root;            // root² - 1, and root
    V exponent, lost;           // the second is 1 - exp(-exponent)
    V squared_distance, hellinger;

    FASTDET_HOST_DEVICE Terms(const Shape& one, const Shape& two, T eps) {
      const V dx = one.x - two.x, dy = one.y - two.y, huge = kHuge - V{};
      u1 = dot(one.cos, one.sin, dx, dy), v1 = dot(one.cos, -one.sin, dy, dx);
      u2 = dot(two.cos, two.sin, dx, dy), v2 = dot(two.cos, -two.sin, dy, dx);
      cos = dot(one.cos, one.sin, two.cos, two.sin), sin = dot(one.cos, -one.sin, two.sin, two.cos);
      areas = dot(one.a, -two.a, one.b, two.b);
      aspects = dot(one.a, -two.a, two.b, one.b), crossed = dot(one.a, -one.b, two.a, two.b);
      const V excess = squared(areas) + (squared(cos * aspects) + squared(sin * crossed));
      const V spread = (squared(one.b * u1) + squared(one.a * v1)) + (squared(two.b * u2) + squared(two.a * v2));
      joint = product(4 * (one.a * one.b), two.a * two.b), determinant = joint + excess;
      surplus = lesser((excess - eps) / (joint + eps), huge) + eps;
      root = Lanes::sqrt(lesser(determinant / (joint + eps), huge) + eps);
      exponent = lesser(T(0.25) * spread / (determinant + eps), 40 - V{});
      lost = one_minus_exp(exponent);
      squared_distance = (surplus / (1 + root) + lost) / root;
      hellinger = Lanes::sqrt(greater(squared_distance, eps - V{}) + eps);
    }
  };
};

struct Settings {
  Dtype dtype;  // float32 or float64
  Kind kind;
  double eps, added_variance;  // of ProbIoU
};

template <template <class> class Lanes, class Body>
void dispatch_probiou(const Settings& settings, const Body& body) {
  dispatch_math(settings.dtype,
                [&]<class T>(T) { body(ProbIou<Lanes<T>>{T(settings.eps), T(settings.added_variance)}); });
}

// Calls `body(overlap)`.
template <template <class> class Lanes, class Body>
void dispatch(const Settings& settings, const Body& body) {
  if (settings.kind == Kind::kProbIou) return dispatch_probiou<Lanes>(settings, body);
  dispatch_math(settings.dtype, [&]<class T>(T) { body(Polygon<Lanes<T>>{}); });
}

}  // namespace fastdet::rotated
