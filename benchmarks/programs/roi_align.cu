// RoIAlign on a pyramid, against mmcv's kernels. Those know only NCHW and take a launch for each level. They
// get their RoIs sorted by level, and are not charged for that.
#include "roi_align/roi_align.h"

#include <algorithm>

#include "bench.h"
#ifdef FASTDET_WITH_MMCV
#include "roi_align_cuda_kernel.cuh"
#endif

namespace fastdet::bench {
namespace {

constexpr float kFinestScale = 56;

struct Roi {
  float image, x1, y1, x2, y2;
};

struct Scene {
  int height, width, levels, channels;
  std::vector<Roi> rois;
  int bins = 7;  // along each side

  static float scale(int level) { return 0.25f / (1 << level); }

  int level_of(const Roi& roi) const {
    const float size = std::sqrt((roi.x2 - roi.x1) * (roi.y2 - roi.y1)) / kFinestScale + 1e-6f;
    return std::clamp(static_cast<int>(std::floor(std::log2(size))), 0, levels - 1);
  }

  // Adds `each` RoIs around each of `objects` objects, whose sides go from `smallest` to `largest` in equal ratios.
  Scene& around(int objects, int each, float smallest, float largest) {
    const std::vector<float> places = random_values(3 * objects, 1), noise = random_values(4 * objects * each, 2);
    for (int i = 0; i < objects * each; ++i) {
      const int object = i % objects;
      const float side = smallest * std::pow(largest / smallest, object / std::max(objects - 1.f, 1.f));
      const float *place = &places[3 * object], *jitter = &noise[4 * i], aspect = std::exp2(place[2] / 4);
      const float w = side * aspect, h = side / aspect;
      const float x = (width - w) * (place[0] + 1) / 2, y = (height - h) * (place[1] + 1) / 2;
      const auto edge = [](float at, float shift, float limit) { return std::clamp(at + 0.15f * shift, 0.f, limit); };
      rois.push_back({0, edge(x, w * jitter[0], width), edge(y, h * jitter[1], height),
                      edge(x + w, w * jitter[2], width), edge(y + h, h * jitter[3], height)});
    }
    return *this;
  }
};

Scene full_scene() { return {800, 1344, 4, 256}; }

Scene proposals(const Bench& bench) {
  return bench.small ? Scene{320, 416, 3, 64}.around(15, 1, 32, 280) : full_scene().around(200, 5, 32, 560);
}

Scene samples(const Bench& bench) {
  return bench.small ? Scene{224, 288, 3, 128}.around(6, 5, 32, 180) : full_scene().around(32, 16, 32, 560);
}

Scene masks(const Bench& bench) {
  Scene scene = bench.small ? Scene{224, 288, 3, 64}.around(4, 4, 32, 180) : samples(bench);
  scene.bins = 14;
  return scene;
}

// They all lie on the finest level, where a bin is about one pixel.
Scene small_objects(const Bench& bench) {
  return bench.small ? Scene{224, 288, 1, 64}.around(32, 2, 16, 48) : Scene{800, 1344, 1, 256}.around(200, 5, 16, 48);
}

Scene crowd(const Bench& bench) {
  return bench.small ? Scene{224, 288, 3, 128}.around(1, 32, 32, 32) : full_scene().around(1, 128, 32, 32);
}

// The two taps of every sample of a bin along one axis. The RoIs are inside the image.
std::vector<Tap<float>> taps_of(float from, float to, int bin, int bins, int ratio, int size) {
  const float bin_size = (to - from) / bins;
  const int count = ratio > 0 ? ratio : static_cast<int>(std::ceil(bin_size));
  std::vector<Tap<float>> taps;
  for (int i = 0; i < count; ++i) {
    const float position = std::clamp(from + (bin + (i + 0.5f) / count) * bin_size, 0.f, size - 1.f);
    const int low = static_cast<int>(position);
    taps.push_back({low, (low + 1 - position) / count});
    taps.push_back({std::min(low + 1, size - 1), (position - low) / count});
  }
  return taps;
}

// The levels and then the pooled maps: on the device, and on the host with the right results.
template <class T>
class Maps {
 public:
  Maps(const Scene& scene, int ratio, bool backward, bool channels_last) : rois(scene.rois) {
    for (int level = 0; level < scene.levels; ++level)
      add(1, scene.channels, scene.height >> (level + 2), scene.width >> (level + 2), !backward, channels_last);
    add(scene.rois.size(), scene.channels, scene.bins, scene.bins, backward, channels_last);
    for (size_t i = 0; i < scene.rois.size(); ++i)
      solve(i, scene.rois[i], scene.level_of(scene.rois[i]), ratio, backward);
  }

  void check() const {
    for (size_t i = 0; i < arrays_.size(); ++i)
      expect_close("map " + std::to_string(i), arrays_[i].read(), values_[i], 1e-3 + kRounding<T>);
  }

  const Array<Roi> rois;
  std::vector<FeatureMap> device;

 private:
  void add(int64_t batch, int channels, int height, int width, bool is_input, bool channels_last) {
    const int64_t pixels = height * width, size = channels * pixels, step = channels_last ? channels : 1;
    values_.push_back(is_input ? random_values_of<T>(batch * size, values_.size()) : std::vector<float>(batch * size));
    arrays_.push_back(is_input ? stored_as<T>(values_.back()) : Array<T>(batch * size));
    host_.push_back(
        {values_.back().data(), batch, channels, height, width, size, channels_last ? 1 : pixels, width * step, step});
    device.emplace_back(host_.back()).data = arrays_.back().data();
  }

  void solve(int64_t index, const Roi& roi, int level, int ratio, bool backward) {
    const FeatureMap& map = host_[level];
    const int bins = host_.back().width;
    const auto on_map = [&](float at) { return at * Scene::scale(level) - 0.5f; };
    for (int y = 0; y < bins; ++y) {
      for (int x = 0; x < bins; ++x) {
        const auto rows = taps_of(on_map(roi.y1), on_map(roi.y2), y, bins, ratio, map.height);
        const auto columns = taps_of(on_map(roi.x1), on_map(roi.x2), x, bins, ratio, map.width);
        for (int channel = 0; channel < map.channels; ++channel) {
          float& bin = *host_.back().at<float>(index, channel, y, x);
          for (const Tap<float> row : rows) {
            for (const Tap<float> column : columns) {
              float& pixel = *map.at<float>(0, channel, row.pixel, column.pixel);
              (backward ? pixel : bin) += row.weight * column.weight * (backward ? bin : pixel);
            }
          }
        }
      }
    }
  }

  std::vector<std::vector<float>> values_;
  std::vector<Array<T>> arrays_;
  std::vector<FeatureMap> host_;
};

template <class T>
void time_ours(Bench& bench, const Scene& scene, int ratio, bool backward, bool channels_last) {
  const Maps<T> maps(scene, ratio, backward, channels_last);
  roi::Params params{kDtype<T>, {},   scene.levels, maps.rois.data(), maps.device.back(),
                     ratio,     true, kFinestScale, channels_last};
  for (int level = 0; level < scene.levels; ++level) params.levels[level] = {maps.device[level], Scene::scale(level)};
  bench.ours([&] { backward ? run(roi::Backward{params}, bench) : run(roi::Forward{params}, bench); },
             [&] { maps.check(); });
}

#ifdef FASTDET_WITH_MMCV
void launch_mmcv(Bench& bench, const Scene& scene, const Maps<float>& maps, int ratio, bool backward) {
  constexpr int kAverage = 1;
  float* const no_argmax = nullptr;
  for (int level = 0, first = 0; level < scene.levels; ++level) {
    const FeatureMap& map = maps.device[level];
    const int count = std::ranges::count(scene.rois, level, [&](const Roi& roi) { return scene.level_of(roi); });
    const int outputs = count * map.channels * scene.bins * scene.bins;
    const float* rois = &maps.rois.data()[first].image;
    float *features = map.at<float>(0), *pooled = maps.device.back().at<float>(first);
    first += count;
    if (backward) fill_bytes(bench, features, 0, map.image_stride * sizeof(float));
    if (count == 0) continue;
    const auto go = [&](auto kernel, auto... arrays) {
      launch(bench, kernel, GET_BLOCKS(outputs), THREADS_PER_BLOCK, 0, outputs, arrays..., scene.bins, scene.bins,
             Scene::scale(level), ratio, kAverage, true, map.channels, map.height, map.width);
    };
    backward ? go(roi_align_backward_cuda_kernel<float>, pooled, rois, no_argmax, no_argmax, features)
             : go(roi_align_forward_cuda_kernel<float>, features, rois, pooled, no_argmax, no_argmax);
  }
}
#endif

enum Direction { kForward, kBackward };
enum Layout { kNchw, kChannelsLast };

void race(Bench& bench, Scene scene, Direction direction, Layout layout, int ratio) {
  const bool backward = direction == kBackward;
  time_ours<float>(bench, scene, ratio, backward, layout == kChannelsLast);
#ifdef FASTDET_WITH_MMCV
  std::ranges::stable_sort(scene.rois, {}, [&](const Roi& roi) { return scene.level_of(roi); });
  const Maps<float> maps(scene, ratio, backward, false);
  bench.peer([&] { launch_mmcv(bench, scene, maps, ratio, backward); }, [&] { maps.check(); });
#endif
}

}  // namespace

FASTDET_CASE("roi-forward", kQuarterGpu, race(bench, proposals(bench), kForward, kChannelsLast, 2));
FASTDET_CASE("roi-forward-nchw", kQuarterGpu, race(bench, proposals(bench), kForward, kNchw, 2));
FASTDET_CASE("roi-forward-nchw-adaptive", kQuarterGpu, race(bench, proposals(bench), kForward, kNchw, 0));
FASTDET_CASE("roi-forward-14x14", kQuarterGpu, race(bench, masks(bench), kForward, kChannelsLast, 2));
FASTDET_CASE("roi-forward-14x14-nchw", kQuarterGpu, race(bench, masks(bench), kForward, kNchw, 2));
FASTDET_CASE("roi-forward-small", kQuarterGpu, race(bench, small_objects(bench), kForward, kChannelsLast, 2));
FASTDET_CASE("roi-forward-small-nchw", kQuarterGpu, race(bench, small_objects(bench), kForward, kNchw, 2));
FASTDET_CASE("roi-forward-bf16", kQuarterGpu, time_ours<BFloat16>(bench, proposals(bench), 2, false, true));
FASTDET_CASE("roi-backward", kQuarterGpu, race(bench, samples(bench), kBackward, kChannelsLast, 2));
FASTDET_CASE("roi-backward-nchw", kQuarterGpu, race(bench, samples(bench), kBackward, kNchw, 2));
FASTDET_CASE("roi-backward-nchw-adaptive", kQuarterGpu, race(bench, samples(bench), kBackward, kNchw, 0));
FASTDET_CASE("roi-backward-14x14", kQuarterGpu, race(bench, masks(bench), kBackward, kChannelsLast, 2));
FASTDET_CASE("roi-backward-14x14-nchw", kQuarterGpu, race(bench, masks(bench), kBackward, kNchw, 2));
FASTDET_CASE("roi-backward-small", kQuarterGpu, race(bench, small_objects(bench), kBackward, kChannelsLast, 2));
FASTDET_CASE("roi-backward-small-nchw", kQuarterGpu, race(bench, small_objects(bench), kBackward, kNchw, 2));
FASTDET_CASE("roi-backward-bf16", kQuarterGpu, time_ours<BFloat16>(bench, samples(bench), 2, true, true));
FASTDET_CASE("roi-backward-crowded", kWholeGpu, race(bench, crowd(bench), kBackward, kChannelsLast, 2));

}  // namespace fastdet::bench
