// Non-maximum suppression (NMS), hard and soft. Both have one definition: pick the best box that is left, lower the
// ranks of the boxes of its class that it overlaps, and repeat. A pick is a box that has been selected for the output.
// A rank is a score and an index packed into one sort key (common/rank.h). T is the type of boxes, and S that of
// scores.
#pragma once

#include <cmath>

#include "common/box.h"
#include "common/context.h"
#include "common/rank.h"

namespace fastdet::suppression {

enum class Method { kHard, kLinear, kGaussian, kNaive };  // as fastdet/ops/nms.py numbers them

struct Settings {
  Dtype box_dtype, score_dtype;  // float32 or float64
  Method method;
  double iou_threshold, sigma, min_score, offset;
};

// One list of boxes.
struct ListParams {
  Settings settings;
  const void* boxes;      // [count, 4]
  const void* scores;     // [count]
  const int64_t* labels;  // [count], or null for one class
  int count, limit;       // 0 < limit ≤ count
  int64_t* keep;          // [limit]
  void* kept_scores;      // [limit]; null for hard suppression
};

// A batch of images with a score for each row and class.
struct BatchParams {
  Settings settings;
  const void* boxes;   // [images, rows, 4], or [images, rows, classes, 4]
  const void* scores;  // [images, rows, classes]
  bool box_per_class;
  int64_t image_stride, row_stride, class_stride;  // of the scores
  int64_t images;
  int rows, classes;
  double score_threshold;
  int top_k, max_detections;  // top_k ≤ rows
  bool class_agnostic;        // candidates of different classes suppress each other too
  void* best_boxes;           // [images, max_detections, 4]
  void* best_scores;          // [images, max_detections]
  int64_t* labels;            // [images, max_detections]
  int64_t* counts;            // [images]
  int64_t* indices;           // [images, max_detections], or null
};

int64_t run(const ListParams& params, Context& context);  // returns how many boxes it kept
void run(const BatchParams& params, Context& context);

// CUDA only: `run` without its wait. Returns where on the device the number kept will be.
const int* enqueue(const ListParams& params, Context& context);

template <class T, class S>
struct Rule {
  Method method;
  T iou_threshold, sigma, offset;
  S min_score;

  FASTDET_HOST_DEVICE bool admits(const Box<T>& box, S score) const { return score >= min_score && is_finite(box); }

  // A pick changes no box that it overlaps by less than `min_iou`, unless the rule acts at IoU 0 too.
  T min_iou() const { return method == Method::kGaussian ? 0 : iou_threshold; }
  bool affects_disjoint_boxes() const {
    return method == Method::kHard ? iou_threshold < 0 : method == Method::kNaive && iou_threshold <= 0;
  }

  // The soft methods: whether a pick leaves alone a box that it overlaps by this much, and otherwise its score's
  // factor.
  FASTDET_HOST_DEVICE bool leaves_unchanged(T overlap) const {
    return method == Method::kGaussian ? overlap == 0 : overlap < iou_threshold;
  }

  FASTDET_HOST_DEVICE S factor(T overlap) const {
    return static_cast<S>(method == Method::kGaussian ? std::exp(-(overlap * overlap) / sigma)
                          : method == Method::kLinear ? 1 - overlap
                                                      : 0);
  }

  FASTDET_HOST_DEVICE Rank<S> rank_if_left(S score, unsigned index) const {
    return score >= min_score ? make_rank(score, index) : 0;
  }

  FASTDET_HOST_DEVICE Rank<S> decay(Rank<S> rank, S factor) const {
    return rank_if_left(product(score_of<S>(rank), factor), index_of(rank));
  }

  // A box's rank after a pick that it overlaps by this much, or 0 if that removes it.
  FASTDET_HOST_DEVICE Rank<S> demote(Rank<S> rank, T overlap) const {
    if (method == Method::kHard) return overlap > iou_threshold ? 0 : rank;
    return leaves_unchanged(overlap) ? rank : decay(rank, factor(overlap));
  }
};

// Calls `body(rule)` with the settings rounded to the types of the boxes and scores.
template <class Body>
void dispatch_rule(const Settings& settings, const Body& body) {
  dispatch_math(settings.box_dtype, [&]<class T>(T) {
    dispatch_math(settings.score_dtype, [&]<class S>(S) {
      const double min_score = settings.method == Method::kHard ? -INFINITY : settings.min_score;
      body(Rule<T, S>{settings.method, T(settings.iou_threshold), T(settings.sigma), T(settings.offset), S(min_score)});
    });
  });
}

// One image of a batch. Its candidates are indexed by row × classes + class.
template <class T, class S>
struct Image {
  const BatchParams& params;
  int64_t number;

  FASTDET_HOST_DEVICE const S* scores(int row) const {
    return static_cast<const S*>(params.scores) + number * params.image_stride + row * params.row_stride;
  }

  FASTDET_HOST_DEVICE int box_stride() const { return params.box_per_class ? params.classes : 1; }

  FASTDET_HOST_DEVICE const Box<T>& box(int row, int label) const {
    const int64_t first = (number * params.rows + row) * box_stride();
    return static_cast<const Box<T>*>(params.boxes)[first + (params.box_per_class ? label : 0)];
  }

  // Writes a pick, or padding for rank 0.
  FASTDET_HOST_DEVICE void write(int64_t slot, Rank<S> rank) const {
    const int64_t at = number * params.max_detections + slot;
    const int row = rank ? index_of(rank) / params.classes : 0, label = index_of(rank) - row * params.classes;
    static_cast<Box<T>*>(params.best_boxes)[at] = rank ? box(row, label) : Box<T>{};
    static_cast<S*>(params.best_scores)[at] = rank ? score_of<S>(rank) : 0;
    params.labels[at] = rank ? label : -1;
    if (params.indices) params.indices[at] = rank ? row : -1;
  }
};

}  // namespace fastdet::suppression
