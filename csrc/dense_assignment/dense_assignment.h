// The assigners of dense heads. Each true box claims its best few points, and a point that several claim goes to the
// box that suits it best. A pair is scored when it is needed and never stored, so memory does not grow with boxes ×
// points. The rules in rules.h say what is best, and steps.h has the steps that both rules and both devices share.
#pragma once

#include "common/context.h"
#include "common/scalar.h"

namespace fastdet::dense {

inline constexpr int kMaxTopK = 32;  // a warp holds a box's best points, one in each lane

struct Batch {
  Dtype dtype;                                       // of all floats: float32 or float64
  const void* scores;                                // [images, point_count, classes]
  int64_t image_stride, point_stride, class_stride;  // of the scores
  const void* boxes;                                 // [images, point_count, 4]
  const void* points;                                // [point_count, 2]
  const void* gt_boxes;                              // [images, max_boxes, 4]
  const int64_t* gt_labels;                          // [images, max_boxes]
  const int64_t* gt_counts;                          // [images]
  int64_t images, classes;
  int point_count, max_boxes, top_k;
  int64_t* matches;  // [images, point_count]
  void* quality;     // [images, point_count]
};

struct TaskAlignedParams {
  Batch batch;
  double alpha, beta, min_size;
  int keep;  // the most points that a box keeps in the end, or 0 for all
};

enum class Cost { kYolox, kRtmdet };  // as fastdet/ops/dense_assignment.py numbers them

struct DynamicKParams {
  Batch batch;
  const void* strides;  // [point_count]
  Cost cost;
  double radius, iou_weight, class_weight;
};

void run(const TaskAlignedParams& params, Context& context);
void run(const DynamicKParams& params, Context& context);

}  // namespace fastdet::dense
