// Rotated boxes, against mmcv's kernels. Its NMS is charged only for the kernel that tests the pairs, and not for its
// sort or for the pass over them on the CPU. Its RoIAlign knows only NCHW.
#include "box_iou_rotated/box_iou_rotated.h"
#include "nms_rotated/nms_rotated.h"
#include "roi_align_rotated/roi_align_rotated.h"

#include <algorithm>
#include <complex>
#include <numbers>
#include <numeric>

#include "bench.h"

#ifdef FASTDET_WITH_MMCV
#include <roi_align_rotated_cuda_kernel.cuh>
// The other two would include torch, and each defines a function of the same name.
#define PYTORCH_CUDA_HELPER
#include <box_iou_rotated_cuda.cuh>
#define divideUP divide_up_for_nms
#include <nms_rotated_cuda.cuh>
#endif

namespace fastdet::bench {
namespace {

using RotatedBox = rotated::RotatedBox<float>;
using Boxes = std::vector<RotatedBox>;
using Point = std::complex<double>;

constexpr rotated::Settings kPolygons{Dtype::Float, rotated::Kind::kPolygon, 0, 0};

// These two are as in harness/inputs.py.
Boxes spread_boxes(int count, float side, unsigned seed) {
  const std::vector<float> draws = random_values(5 * count, seed, 0, 1);
  Boxes boxes;
  for (const float* draw = draws.data(); std::ssize(boxes) < count; draw += 5) {
    const float length = 16 * std::pow(10.f, draw[2]), angle = (draw[4] - 0.5f) * std::numbers::pi_v<float>;
    boxes.push_back({draw[0] * side, draw[1] * side, length, length / std::pow(4.f, draw[3]), angle});
  }
  return boxes;
}

Boxes clustered_boxes(int count, float side, int object_count) {
  const Boxes objects = spread_boxes(object_count, side, 0);
  const std::vector<float> draws = random_values(15 * count, 1);
  Boxes boxes;
  for (int i = 0; i < count; ++i) {
    const auto noise = [&](int k) { return std::reduce(&draws[15 * i + 3 * k], &draws[15 * i + 3 * k] + 3) / 4; };
    const auto [x, y, width, height, angle] = objects[i % object_count];
    boxes.push_back({x + noise(0) * height, y + noise(1) * height, width * std::exp(noise(2)),
                     height * std::exp(noise(3)), angle + noise(4)});
  }
  return boxes;
}

// A point of a box, given in shares of its sides from its centre.
Point point_of(const RotatedBox& box, double across, double down) {
  return Point(box.x, box.y) + Point(across * box.width, down * box.height) * std::polar<double>(1, box.angle);
}

// By clipping one polygon to each side of the other in turn, in fp64.
double exact_iou(const RotatedBox& a, const RotatedBox& b) {
  if (2 * std::hypot(a.x - b.x, a.y - b.y) > a.width + a.height + b.width + b.height) return 0;
  const auto corners = [](const RotatedBox& box) {
    return std::vector{point_of(box, -.5, -.5), point_of(box, .5, -.5), point_of(box, .5, .5), point_of(box, -.5, .5)};
  };
  const auto cross = [](Point u, Point v) { return std::imag(std::conj(u) * v); };
  std::vector<Point> polygon = corners(a);
  const std::vector<Point> window = corners(b);
  for (int side = 0; side < 4; ++side) {
    const auto depth = [&](Point point) { return cross(window[(side + 1) % 4] - window[side], point - window[side]); };
    std::vector<Point> inside;
    for (size_t i = 0; i < polygon.size(); ++i) {
      const Point from = polygon[i], to = polygon[(i + 1) % polygon.size()];
      if (depth(from) >= 0) inside.push_back(from);
      if (depth(from) * depth(to) < 0) inside.push_back(from + (to - from) * (depth(from) / (depth(from) - depth(to))));
    }
    polygon = inside;
  }
  double shared = 0;
  for (size_t i = 0; i < polygon.size(); ++i) shared += cross(polygon[i], polygon[(i + 1) % polygon.size()]) / 2;
  return shared / (a.width * a.height + b.width * b.height - shared);
}

void overlaps(Bench& bench) {
  const int rows = bench.small ? 32 : 256, columns = bench.small ? 1280 : 65'536;
  const Boxes first = spread_boxes(rows, 1024, 0), second = spread_boxes(columns, 1024, 1);
  std::vector<double> expected;
  for (const RotatedBox& a : first) {
    for (const RotatedBox& b : second) expected.push_back(exact_iou(a, b));
  }
  const Array<RotatedBox> boxes1(first), boxes2(second);
  const Array<float> found(expected.size());
  const rotated::Lists lists{kPolygons, boxes1.data(), boxes2.data(), 1, rows, columns};
  bench.ours([&] { run(rotated::ForwardParams{lists, found.data()}, bench); },
             [&] { expect_close("overlaps", found.read(), expected, 1e-5); });
#ifdef FASTDET_WITH_MMCV
  const auto theirs = [&] {
    launch(bench, box_iou_rotated_cuda_kernel<float>, GET_BLOCKS(rows * columns), THREADS_PER_BLOCK, 0, rows, columns,
           &boxes1.data()->x, &boxes2.data()->x, found.data(), 0, false);
  };
  // It is wrong for a rare pair, so its mean error is checked.
  bench.peer(theirs, [&] {
    const std::vector<float> values = found.read();
    double error = 0;
    for (size_t i = 0; i < values.size(); ++i) error += std::abs(values[i] - expected[i]) / values.size();
    FASTDET_CHECK(error < 1e-6, "the overlaps' mean error is ", error);
  });
#endif
}

// Greedy suppression of boxes that are best first.
template <class Beats>
std::vector<int64_t> survivors(int count, const Beats& beats) {
  std::vector<int64_t> kept;
  for (int i = 0; i < count; ++i) {
    if (std::ranges::none_of(kept, [&](int better) { return beats(better, i); })) kept.push_back(i);
  }
  return kept;
}

// The boxes are in order already, which saves fastdet's sort nothing.
void suppression(Bench& bench) {
  constexpr float kThreshold = 0.5;
  const int count = bench.small ? 256 : 5000;
  const Boxes host = clustered_boxes(count, 1024, 50);
  std::vector<float> descending(count);
  std::iota(descending.rbegin(), descending.rend(), 0);
  const auto expected =
      survivors(count, [&](int better, int i) { return exact_iou(host[better], host[i]) > kThreshold; });
  const Array<RotatedBox> boxes(host);
  const Array<float> scores(descending);
  const Array<int64_t> keep(count), counts(1);
  const rotated::SuppressParams params{
      kPolygons,   rotated::Rule::kGreedy, kThreshold, boxes.data(), scores.data(), nullptr, 1, count, 1, count, count,
      keep.data(), counts.data()};
  bench.ours([&] { run(params, bench); },
             [&] {
               std::vector<int64_t> kept = keep.read();
               kept.resize(std::clamp<int64_t>(counts.read()[0], 0, count));
               expect_equal("keep", kept, expected);
             });
#ifdef FASTDET_WITH_MMCV
  const int words = ceil_div(count, threadsPerBlock);
  const Array<unsigned long long> mask(size_t{1} * count * words);
  const auto theirs = [&] {
    launch(bench, nms_rotated_cuda_kernel<float>, dim3(words, words), threadsPerBlock, 0, count, kThreshold,
           &boxes.data()->x, mask.data(), 0);
  };
  bench.peer(theirs, [&] {
    const auto bits = mask.read();
    expect_equal("keep",
                 survivors(count, [&](int better, int i) { return bits[better * words + i / 64] >> i % 64 & 1; }),
                 expected);
  });
#endif
}

constexpr int kBins = 7, kRatio = 2, kStride = 8;

// A map and its pooled RoIs in one layout. One of the two is the input, and the host has the right values of the other.
struct Pooling {
  struct Roi {
    float image;
    RotatedBox box;
  };

  const bool backward, channels_last;
  const int side, channels;
  const Boxes boxes;
  std::vector<float> on_map = values(1, side, !backward), in_bins = values(boxes.size(), kBins, backward);
  const Array<float> input{backward ? in_bins : on_map}, output{(backward ? on_map : in_bins).size()};
  const Array<Roi> rois{rows()};

  // The small scene has as many RoIs for each pixel as the large one.
  Pooling(const Bench& bench, bool backward, bool channels_last)
      : backward(backward),
        channels_last(channels_last),
        side(bench.small ? 16 : 128),
        channels(256),
        boxes(bench.small ? clustered_boxes(16, side * kStride, 16) : clustered_boxes(1000, side * kStride, 50)) {
    constexpr int kSamples = kBins * kRatio;
    const FeatureMap map = view(on_map.data(), 1, side), pooled = view(in_bins.data(), boxes.size(), kBins);
    for (size_t i = 0; i < boxes.size() * kSamples * kSamples; ++i) {
      const int roi = i / kSamples / kSamples, row = i / kSamples % kSamples, column = i % kSamples;
      const Point at =
          point_of(boxes[roi], (column + 0.5) / kSamples - 0.5, (row + 0.5) / kSamples - 0.5) / double{kStride} -
          Point(0.5, 0.5);
      if (std::min(at.real(), at.imag()) < -1 || std::max(at.real(), at.imag()) > side) continue;
      const double x = std::clamp(at.real(), 0.0, side - 1.0), y = std::clamp(at.imag(), 0.0, side - 1.0);
      for (int v = y; v < y + 1; ++v) {
        for (int u = x; u < x + 1; ++u) {
          const float weight = (1 - std::abs(x - u)) * (1 - std::abs(y - v)) / (kRatio * kRatio);
          for (int channel = 0; channel < channels; ++channel) {
            float &pixel = *map.at<float>(0, channel, v, u),
                  &bin = *pooled.at<float>(roi, channel, row / kRatio, column / kRatio);
            (backward ? pixel : bin) += weight * (backward ? bin : pixel);
          }
        }
      }
    }
  }

  std::vector<float> values(size_t batch, int size, bool is_input) const {
    const size_t count = batch * channels * size * size;
    return is_input ? random_values(count, 2) : std::vector<float>(count);
  }

  std::vector<Roi> rows() const {
    std::vector<Roi> all;
    for (const RotatedBox& box : boxes) all.push_back({0, box});
    return all;
  }

  FeatureMap view(float* data, int64_t batch, int size) const {
    const int64_t pixels = size * size, step = channels_last ? channels : 1;
    return {data, batch, channels, size, size, channels * pixels, channels_last ? 1 : pixels, size * step, step};
  }

  void check() const { expect_close("the output", output.read(), backward ? on_map : in_bins, 1e-3); }
};

void roi_align(Bench& bench, bool backward, bool channels_last) {
  const Pooling own(bench, backward, channels_last);
  const rotated_roi::Params params{Dtype::Float,
                                   own.view((backward ? own.output : own.input).data(), 1, own.side),
                                   own.view((backward ? own.input : own.output).data(), own.boxes.size(), kBins),
                                   channels_last,
                                   channels_last,
                                   own.rois.data(),
                                   1.0 / kStride,
                                   kRatio,
                                   true};
  bench.ours([&] { backward ? run(rotated_roi::Backward{params}, bench) : run(rotated_roi::Forward{params}, bench); },
             [&] { own.check(); });
#ifdef FASTDET_WITH_MMCV
  const Pooling peer(bench, backward, false);
  const auto theirs = [&] {
    const int count = peer.in_bins.size();
    if (backward) fill_bytes(bench, peer.output.data(), 0, peer.output.bytes());
    launch(bench,
           backward ? roi_align_rotated_backward_cuda_kernel<float> : roi_align_rotated_forward_cuda_kernel<float>,
           GET_BLOCKS(count), THREADS_PER_BLOCK, 0, count, peer.input.data(), &peer.rois.data()->image, 1.f / kStride,
           kRatio, true, true, peer.channels, peer.side, peer.side, kBins, kBins, peer.output.data());
  };
  bench.peer(theirs, [&] { peer.check(); });
#endif
}

}  // namespace

FASTDET_CASE("rotated-iou", kQuarterGpu, overlaps(bench));
FASTDET_CASE("rotated-nms", kOneSm, suppression(bench));
FASTDET_CASE("rotated-roi-forward", kQuarterGpu, roi_align(bench, false, true));
FASTDET_CASE("rotated-roi-forward-nchw", kQuarterGpu, roi_align(bench, false, false));
FASTDET_CASE("rotated-roi-backward", kQuarterGpu, roi_align(bench, true, true));
FASTDET_CASE("rotated-roi-backward-nchw", kQuarterGpu, roi_align(bench, true, false));

}  // namespace fastdet::bench
