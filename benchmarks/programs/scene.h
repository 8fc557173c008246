// What SSD300's loss is given: its 8,732 priors, and a few objects in each image.
#pragma once

#include <algorithm>

#include "bench.h"
#include "common/box.h"

namespace fastdet::bench {

inline constexpr int kObjects = 8;

inline Box<float> box_around(float x, float y, float width, float height) {
  return {x - width / 2, y - height / 2, x + width / 2, y + height / 2};
}

inline std::vector<Box<float>> ssd_priors() {
  const struct {
    int cells, shapes;
    float size;
  } levels[] = {{38, 4, 30}, {19, 6, 60}, {10, 6, 111}, {5, 6, 162}, {3, 4, 213}, {1, 4, 264}};
  const float ratios[] = {1, 1, 2, 1 / 2.f, 3, 1 / 3.f};
  std::vector<Box<float>> priors;
  for (const auto [cells, shapes, size] : levels) {
    for (int i = 0; i < cells * cells * shapes; ++i) {
      const float step = 300.f / cells, side = i % shapes == 1 ? 1.3f * size : size,
                  root = std::sqrt(ratios[i % shapes]);
      priors.push_back(
          box_around((i / shapes % cells + 0.5f) * step, (i / shapes / cells + 0.5f) * step, side * root, side / root));
    }
  }
  return priors;
}

inline std::vector<Box<float>> random_boxes(size_t count, unsigned seed) {
  const std::vector<float> values = random_values(4 * count, seed, 20, 280);
  std::vector<Box<float>> boxes;
  for (size_t i = 0; i < values.size(); i += 4) {
    boxes.push_back(box_around(values[i], values[i + 1], values[i + 2] * 0.7f, values[i + 3] * 0.7f));
  }
  return boxes;
}

// SSD's matching, for `kObjects` boxes an image: the best box of IoU 0.5 or more, and then each box's best free prior.
inline std::vector<int64_t> ssd_matches(const std::vector<Box<float>>& priors, const std::vector<Box<float>>& boxes) {
  std::vector<int64_t> all;
  for (size_t first = 0; first < boxes.size(); first += kObjects) {
    std::vector<int64_t> matches;
    std::vector<float> overlaps;  // [boxes, priors]
    for (int box = 0; box < kObjects; ++box) {
      for (const Box<float>& prior : priors) overlaps.push_back(iou(prior, boxes[first + box]));
    }
    const auto at = [&](int box, size_t prior) -> float& { return overlaps[box * priors.size() + prior]; };
    for (size_t prior = 0; prior < priors.size(); ++prior) {
      int best = 0;
      for (int box = 1; box < kObjects; ++box) best = at(box, prior) > at(best, prior) ? box : best;
      matches.push_back(at(best, prior) >= 0.5f ? best : -1);
    }
    for (int round = 0; round < kObjects; ++round) {
      const size_t pair = std::ranges::max_element(overlaps) - overlaps.begin();
      const size_t box = pair / priors.size(), prior = pair % priors.size();
      matches[prior] = box;
      std::fill_n(&at(box, 0), priors.size(), 0);
      for (int other = 0; other < kObjects; ++other) at(other, prior) = 0;
    }
    all.insert(all.end(), matches.begin(), matches.end());
  }
  return all;
}

// Three background priors for each positive of an image, by descending loss.
inline std::vector<char> hard_negatives(const std::vector<float>& losses, const std::vector<int64_t>& matches,
                                        size_t prior_count) {
  std::vector<char> mask(losses.size());
  for (size_t first = 0; first < losses.size(); first += prior_count) {
    std::vector<size_t> order;
    for (size_t i = first; i < first + prior_count; ++i) {
      if (matches[i] < 0) order.push_back(i);
    }
    std::ranges::stable_sort(order, [&](size_t a, size_t b) { return losses[a] > losses[b]; });
    order.resize(std::min(order.size(), 3 * (prior_count - order.size())));
    for (const size_t i : order) mask[i] = true;
  }
  return mask;
}

}  // namespace fastdet::bench
