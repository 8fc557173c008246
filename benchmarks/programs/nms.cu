// Suppression. mmcv's NMS is charged for its two kernels, and not for its sort and gathers; it has no GPU Soft-NMS.
// Neither side is charged for the host's wait for the number of boxes kept.
#include "nms/nms.h"

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <numeric>

#include "bench.h"

#ifdef FASTDET_WITH_MMCV
#include <nms_cuda_kernel.cuh>
#endif

namespace fastdet::bench {
namespace {

using suppression::Method;
using suppression::Settings;
using Boxes = std::vector<Box<float>>;

constexpr Settings hard(double iou) { return {Dtype::Float, Dtype::Float, Method::kHard, iou, 0, 0, 0}; }
constexpr Settings soft(Method method, double sigma = 0.5, double min_score = 1e-3) {
  return {Dtype::Float, Dtype::Float, method, 0.3, sigma, min_score, 0};
}

// Boxes round objects whose sides are from a twentieth to a half of the image's height, as in harness/inputs.py.
Boxes clustered_boxes(int count, int objects, unsigned seed, float spread = 0.25f, float height = 800,
                      float width = 1344) {
  const std::vector<float> shapes = random_values(4 * objects, seed, 0, 1), draws = random_values(13 * count, seed + 1);
  Boxes boxes(count);
  for (int i = 0; i < count; ++i) {
    const float *draw = &draws[13 * i], *shape = &shapes[4 * static_cast<int>((draw[12] + 1) / 2 * objects)];
    const auto noise = [&](int k) {
      return spread * (draw[3 * k] + draw[3 * k + 1] + draw[3 * k + 2]);
    };  // bell-shaped
    const auto span = [&](float size, float place, float extent, int axis) {
      const float centre = place * (extent - size) + size * (0.5f + noise(axis)),
                  half = size * std::exp(noise(2 + axis)) / 2;
      return std::pair(std::clamp(centre - half, 0.f, extent), std::clamp(centre + half, 0.f, extent));
    };
    const float side = height * 0.05f * std::pow(10.f, shape[0]), aspect = std::exp2(shape[1] - 0.5f);
    const auto [x1, x2] = span(side * aspect, shape[2], width, 0);
    const auto [y1, y2] = span(side / aspect, shape[3], height, 1);
    boxes[i] = {x1, y1, x2, y2};
  }
  return boxes;
}

// Evenly spaced from 0.05 to 1, in random order.
std::vector<float> distinct_scores(int count) {
  const std::vector<float> draws = random_values(count, 0);
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return draws[a] < draws[b]; });
  std::vector<float> scores;
  for (const int place : order) scores.push_back(0.05f + 0.95f * place / count);
  return scores;
}

struct Pick {
  float score;
  int index;

  bool operator<(const Pick& other) const { return score != other.score ? score > other.score : index < other.index; }
};

// The sequential definition, on the CPU. `box_at` takes an index.
template <class BoxAt>
std::vector<Pick> picks_of(std::vector<Pick> left, const BoxAt& box_at, const Settings& settings) {
  const float threshold = settings.iou_threshold, sigma = settings.sigma, min_score = settings.min_score;
  std::vector<Pick> picks;
  while (!left.empty()) {
    const Pick pick = picks.emplace_back(*std::min_element(left.begin(), left.end()));
    std::vector<Pick> next;
    for (Pick other : left) {
      const float overlap = iou(box_at(pick.index), box_at(other.index));
      if (settings.method == Method::kLinear && overlap >= threshold) other.score *= 1 - overlap;
      if (settings.method == Method::kGaussian) other.score *= std::exp(-(overlap * overlap) / sigma);
      const bool stays = settings.method == Method::kHard ? overlap <= threshold : other.score >= min_score;
      if (stays && other.index != pick.index) next.push_back(other);
    }
    left = next;
  }
  return picks;
}

template <class T>
std::vector<T> column(const std::vector<Pick>& picks, T Pick::* member) {
  std::vector<T> values;
  for (const Pick& pick : picks) values.push_back(pick.*member);
  return values;
}

template <class T>
std::vector<T> first_values(const Array<T>& array, size_t count) {
  std::vector<T> values = array.read();
  values.resize(std::min(count, values.size()));
  return values;
}

template <class Index>
std::vector<float> by_index(const std::vector<Index>& indices, const std::vector<float>& scores, int count) {
  std::vector<float> values(count, -1);
  for (size_t i = 0; i < indices.size(); ++i) values.at(indices[i]) = scores[i];
  return values;
}

void mmcv_nms([[maybe_unused]] Bench& bench, const Boxes& boxes, std::vector<Pick> all, const std::vector<Pick>& picks,
              float threshold) {
#ifdef FASTDET_WITH_MMCV
  std::sort(all.begin(), all.end());
  Boxes sorted;
  for (const Pick& each : all) sorted.push_back(boxes[each.index]);
  const int count = all.size(), words = ceil_div(count, threadsPerBlock);
  const Array<Box<float>> input(sorted);
  const Array<unsigned long long> mask(size_t{1} * count * words);
  const Array<char> kept{std::vector<char>(count)};
  const auto run = [&] {
    launch(bench, nms_cuda, dim3(words, words), threadsPerBlock, 0, count, threshold, 0, &input.data()->x1,
           mask.data());
    launch(bench, gather_keep_from_mask, 1, std::min(words, THREADS_PER_BLOCK), words * sizeof(uint64_t),
           reinterpret_cast<bool*>(kept.data()), mask.data(), count);
  };
  bench.peer(run, [&] {
    std::vector<int> indices;
    for (int place = 0; const char is_kept : kept.read()) {
      if (const int index = all[place++].index; is_kept) indices.push_back(index);
    }
    expect_equal("keep", indices, column(picks, &Pick::index));
  });
#endif
}

void one_list(Bench& bench, const Boxes& boxes, const Settings& settings) {
  const int count = boxes.size();
  const std::vector<float> scores = distinct_scores(count);
  std::vector<Pick> all;
  for (int i = 0; i < count; ++i) all.push_back({scores[i], i});
  const std::vector<Pick> picks = picks_of(all, [&](int i) { return boxes[i]; }, settings);
  std::printf("\n@input %d boxes, of which %zu are kept\n", count, picks.size());

  const Array<Box<float>> device_boxes(boxes);
  const Array<float> device_scores(scores), kept_scores(count);
  const Array<int64_t> keep(count);
  const bool is_hard = settings.method == Method::kHard;
  const suppression::ListParams params{settings,
                                       device_boxes.data(),
                                       device_scores.data(),
                                       nullptr,
                                       count,
                                       count,
                                       keep.data(),
                                       is_hard ? nullptr : kept_scores.data()};
  const int* kept_count = nullptr;
  bench.ours([&] { kept_count = enqueue(params, bench); },
             [&] {
               const int kept = read_back(bench, kept_count);
               const std::vector<int64_t> indices = first_values(keep, kept);
               const bool is_exact = settings.method != Method::kGaussian;  // whose exp may swap two close scores
               if (is_exact) expect_equal("keep", indices, column(picks, &Pick::index));
               if (is_hard) return;
               const std::vector<float> found = first_values(kept_scores, kept);
               expect_close("scores", found, column(picks, &Pick::score), is_exact ? 0 : 1e-5);
               expect_close("scores by box", by_index(indices, found, count),
                            by_index(column(picks, &Pick::index), column(picks, &Pick::score), count), 1e-5);
             });
  if (is_hard) mmcv_nms(bench, boxes, all, picks, settings.iou_threshold);
}

// One image before suppression.
struct Outputs {
  int rows, classes;
  Boxes boxes;                // [rows], or [rows, classes]
  std::vector<float> scores;  // [rows, classes]

  bool has_box_per_class() const { return boxes.size() > size_t(rows); }
  Box<float> box(int index) const { return boxes[has_box_per_class() ? index : index / classes]; }
};

void one_image(Bench& bench, const Outputs& image, const Settings& settings, float score_threshold, int top_k,
               int limit, bool class_agnostic = false) {
  std::vector<std::vector<Pick>> lists(image.classes);
  for (int label = 0; label < image.classes; ++label) {
    std::vector<Pick> passed;
    for (int i = label; i < image.rows * image.classes; i += image.classes) {
      if (image.scores[i] > score_threshold) passed.push_back({image.scores[i], i});
    }
    std::sort(passed.begin(), passed.end());
    std::vector<Pick>& list = lists[class_agnostic ? 0 : label];
    list.insert(list.end(), passed.begin(), passed.begin() + std::min<size_t>(passed.size(), top_k));
  }
  std::vector<Pick> picks;
  for (const std::vector<Pick>& list : lists) {
    for (const Pick& pick : picks_of(list, [&](int i) { return image.box(i); }, settings)) picks.push_back(pick);
  }
  std::sort(picks.begin(), picks.end());
  picks.resize(std::min<size_t>(picks.size(), limit));

  const Array<Box<float>> boxes(image.boxes);
  const Array<float> scores(image.scores), best_boxes(4 * limit), best_scores(limit);
  const Array<int64_t> labels(limit), counts(1);
  const suppression::BatchParams params{.settings = settings,
                                        .boxes = boxes.data(),
                                        .scores = scores.data(),
                                        .box_per_class = image.has_box_per_class(),
                                        .row_stride = image.classes,
                                        .class_stride = 1,
                                        .images = 1,
                                        .rows = image.rows,
                                        .classes = image.classes,
                                        .score_threshold = score_threshold,
                                        .top_k = std::min(top_k, image.rows),
                                        .max_detections = limit,
                                        .class_agnostic = class_agnostic,
                                        .best_boxes = best_boxes.data(),
                                        .best_scores = best_scores.data(),
                                        .labels = labels.data(),
                                        .counts = counts.data()};
  bench.ours([&] { run(params, bench); },
             [&] {
               std::vector<float> corners;
               std::vector<int> classes;
               for (const Pick& pick : picks) {
                 const Box<float> box = image.box(pick.index);
                 corners.insert(corners.end(), {box.x1, box.y1, box.x2, box.y2});
                 classes.push_back(pick.index % image.classes);
               }
               expect_equal("counts", counts.read(), std::vector{picks.size()});
               expect_equal("boxes", first_values(best_boxes, corners.size()), corners);
               expect_equal("scores", first_values(best_scores, picks.size()), column(picks, &Pick::score));
               expect_equal("labels", first_values(labels, picks.size()), classes);
             });
}

// Levels stand for classes. Each has its best 1,000 boxes, in order.
void rpn(Bench& bench) {
  constexpr int kRows = 1000, kLevels = 5;
  Outputs image{kRows, kLevels, Boxes(kRows * kLevels), std::vector<float>(kRows * kLevels)};
  for (int level = 0; level < kLevels; ++level) {
    const Boxes boxes = clustered_boxes(kRows, 10, 10 + 2 * level);
    std::vector<float> scores = random_values(kRows, level, 0.05f, 1);
    std::sort(scores.rbegin(), scores.rend());
    for (int row = 0; row < kRows; ++row)
      image.boxes[row * kLevels + level] = boxes[row], image.scores[row * kLevels + level] = scores[row];
  }
  one_image(bench, image, hard(0.7f), 0, kRows, kRows);
}

// About as many scores pass 0.01 as from an SSD300 trained on three classes of blood cell.
Outputs generated_ssd_outputs() {
  constexpr int kRows = 8732;
  constexpr float kPassing[] = {0.28f, 0.045f, 0.025f};
  Outputs image{kRows, 3, clustered_boxes(kRows, 20, 1, 0.15f, 300, 300), random_values(3 * kRows, 0, 0, 1)};
  for (size_t i = 0; i < image.scores.size(); ++i) image.scores[i] = std::pow(0.01f, image.scores[i] / kPassing[i % 3]);
  return image;
}

// A detector with many classes: a few of them have most of the scores that pass, and the rest have some each.
Outputs many_class_outputs(const Boxes& boxes, int classes, int candidates, float threshold) {
  const int rows = boxes.size();
  Outputs image{rows, classes, boxes, random_values(rows * classes, 0, 0, 1)};
  float total = 0;
  for (int label = 0; label < classes; ++label) total += 1.f / (label + 1);
  for (size_t i = 0; i < image.scores.size(); ++i) {
    const float passing = candidates / (total * (i % classes + 1) * rows);
    image.scores[i] = std::pow(threshold, image.scores[i] / passing);
  }
  return image;
}

void ssd_on_voc(Bench& bench) {
  const Outputs image = many_class_outputs(clustered_boxes(8732, 20, 1, 0.15f, 300, 300), 20, 3000, 0.01f);
  one_image(bench, image, hard(0.45f), 0.01f, 400, 200);
}

void cascade(Bench& bench) {
  const Outputs image = many_class_outputs(clustered_boxes(1000, 20, 1, 0.1f), 80, 2000, 0.001f);
  one_image(bench, image, soft(Method::kLinear), 0.001f, image.rows, 100);
}

// ssd_image.py writes the numbers of rows and classes, the boxes and the scores, as text.
Outputs read_ssd_outputs(const char* path) {
  std::ifstream file(path);
  Outputs image{};
  file >> image.rows >> image.classes;
  image.boxes.resize(image.rows), image.scores.resize(image.rows * image.classes);
  for (Box<float>& box : image.boxes) file >> box.x1 >> box.y1 >> box.x2 >> box.y2;
  for (float& score : image.scores) file >> score;
  FASTDET_CHECK(file, "cannot read an SSD's outputs from ", path);
  return image;
}

void ssd(Bench& bench, const Settings& settings, bool class_agnostic = false) {
  const char* path = std::getenv("FASTDET_SSD_IMAGE");
  std::printf("\n@input %s\n", path ? "a real SSD's outputs" : "generated outputs");
  one_image(bench, path ? read_ssd_outputs(path) : generated_ssd_outputs(), settings, 0.01f, 400, 200, class_agnostic);
}

}  // namespace

FASTDET_CASE("nms-1000", kWholeGpu, one_list(bench, clustered_boxes(1000, 50, 1), hard(0.7)));
FASTDET_CASE("nms-1000-some-kept", kWholeGpu, one_list(bench, clustered_boxes(1000, 50, 1, 0.1f), hard(0.5)));
FASTDET_CASE("nms-1000-few-kept", kWholeGpu, one_list(bench, clustered_boxes(1000, 11, 1, 0.03f), hard(0.5)));
FASTDET_CASE("nms-300-few-kept", kWholeGpu, one_list(bench, clustered_boxes(300, 12, 1, 0.03f), hard(0.5)));
FASTDET_CASE("nms-5000", kWholeGpu, one_list(bench, clustered_boxes(5000, 50, 1), hard(0.7)));
FASTDET_CASE("rpn-nms", kWholeGpu, rpn(bench));
FASTDET_CASE("ssd-nms", kWholeGpu, ssd(bench, hard(0.45f)));
FASTDET_CASE("ssd-nms-20-classes", kWholeGpu, ssd_on_voc(bench));
FASTDET_CASE("ssd-nms-agnostic", kWholeGpu, ssd(bench, hard(0.45f), true));
FASTDET_CASE("ssd-nms-soft", kWholeGpu, ssd(bench, soft(Method::kLinear)));
FASTDET_CASE("cascade-nms-soft", kWholeGpu, cascade(bench));
FASTDET_CASE("soft-nms-1000", kWholeGpu, one_list(bench, clustered_boxes(1000, 50, 1), soft(Method::kLinear)));
FASTDET_CASE("soft-nms-gaussian", kOneSm, one_list(bench, clustered_boxes(1000, 50, 1), soft(Method::kGaussian)));
// The worst case: every pick lowers every other score, and no box ever goes.
FASTDET_CASE("soft-nms-overlapping", kOneSm,
             one_list(bench, Boxes(1000, {0, 0, 9, 9}), soft(Method::kGaussian, 20, 0)));

}  // namespace fastdet::bench
