#include "common/binding.h"

#include <cmath>

#include "dense_assignment/dense_assignment.h"

namespace fastdet::dense {
namespace {

constexpr int64_t kMaxRows = 1 << 30;

struct Assignment {
  Batch batch;
  Tensor matches, quality;
};

void require_weight(const Call& call, const char* name, double value) {
  call.require(std::isfinite(value) && value >= 0, name, " must be finite and not negative, got ", value);
}

// Checks what both assigners take, and allocates what both return.
Assignment checked(Call& call, Tensor scores, const Tensor& boxes, const Tensor& points, const Tensor& gt_boxes,
                   const Tensor& gt_labels, const Tensor& gt_counts, int64_t top_k) {
  call.require_floating("scores", scores);
  call.require_floating("boxes", boxes);
  call.require_floating("points", points);
  call.require_floating("gt_boxes", gt_boxes);
  call.require_integer("gt_labels", gt_labels);
  call.require_integer("gt_counts", gt_counts);
  call.require_shape("scores", scores, {kAny, kAny, kAny});
  const int64_t images = scores.size(0), point_count = scores.size(1);
  call.require_shape("boxes", boxes, {images, point_count, 4});
  call.require_shape("points", points, {point_count, 2});
  call.require_shape("gt_boxes", gt_boxes, {images, kAny, 4});
  const int64_t max_boxes = gt_boxes.size(1);
  call.require_shape("gt_labels", gt_labels, {images, max_boxes});
  call.require_shape("gt_counts", gt_counts, {images});
  call.require(point_count <= kMaxRows, "points may have at most ", kMaxRows, " rows, got ", point_count);
  call.require(max_boxes <= kMaxRows, "gt_boxes may have at most ", kMaxRows, " rows, got ", max_boxes);
  call.require(top_k >= 1 && top_k <= kMaxTopK, "top_k must be from 1 to ", kMaxTopK, ", got ", top_k);

  const Dtype dtype = boxes.scalar_type() == Dtype::Double ? Dtype::Double : math_dtype(gt_boxes.scalar_type());
  const Tensor matches = call.empty({images, point_count}, Dtype::Long), quality = call.empty(sizes_of(matches), dtype);
  // Few of the scores are read, so they are read where they lie.
  if (scores.scalar_type() != dtype) scores = call.dense(scores, dtype);
  return {Batch{.dtype = dtype,
                .scores = scores.const_data_ptr(),
                .image_stride = scores.stride(0),
                .point_stride = scores.stride(1),
                .class_stride = scores.stride(2),
                .boxes = call.dense(boxes, dtype).const_data_ptr(),
                .points = call.dense(points, dtype).const_data_ptr(),
                .gt_boxes = call.dense(gt_boxes, dtype).const_data_ptr(),
                .gt_labels = static_cast<const int64_t*>(call.dense(gt_labels, Dtype::Long).const_data_ptr()),
                .gt_counts = static_cast<const int64_t*>(call.dense(gt_counts, Dtype::Long).const_data_ptr()),
                .images = images,
                .classes = scores.size(2),
                .point_count = static_cast<int>(point_count),
                .max_boxes = static_cast<int>(max_boxes),
                .top_k = static_cast<int>(top_k),
                .matches = static_cast<int64_t*>(matches.data_ptr()),
                .quality = quality.data_ptr()},
          matches, quality};
}

std::tuple<Tensor, Tensor> task_aligned_assign(Tensor scores, Tensor boxes, Tensor points, Tensor gt_boxes,
                                               Tensor gt_labels, Tensor gt_counts, int64_t top_k, double alpha,
                                               double beta, double min_size, std::optional<int64_t> keep) {
  Call call("task_aligned_assign", scores);
  require_weight(call, "alpha", alpha);
  require_weight(call, "beta", beta);
  require_weight(call, "min_size", min_size);
  call.require(keep.value_or(1) >= 1 && keep.value_or(1) <= kMaxTopK, "keep must be from 1 to ", kMaxTopK, ", got ",
               keep.value_or(1));
  const auto [batch, matches, quality] = checked(call, scores, boxes, points, gt_boxes, gt_labels, gt_counts, top_k);
  if (matches.numel() > 0)
    run(TaskAlignedParams{batch, alpha, beta, min_size, static_cast<int>(keep.value_or(0))}, call);
  return {matches, quality};
}

std::tuple<Tensor, Tensor> dynamic_k_assign(Tensor scores, Tensor boxes, Tensor points, Tensor strides, Tensor gt_boxes,
                                            Tensor gt_labels, Tensor gt_counts, int64_t cost, int64_t top_k,
                                            double radius, double iou_weight, double class_weight) {
  Call call("dynamic_k_assign", scores);
  call.require(cost == 0 || cost == 1, "cost must be 0 or 1, got ", cost);
  require_weight(call, "radius", radius);
  require_weight(call, "iou_weight", iou_weight);
  require_weight(call, "class_weight", class_weight);
  const auto [batch, matches, quality] = checked(call, scores, boxes, points, gt_boxes, gt_labels, gt_counts, top_k);
  call.require_floating("strides", strides);
  call.require_shape("strides", strides, {batch.point_count});
  if (matches.numel() == 0) return {matches, quality};
  run(DynamicKParams{batch, call.dense(strides, batch.dtype).const_data_ptr(), Cost(cost), radius, iou_weight,
                     class_weight},
      call);
  return {matches, quality};
}

FASTDET_OP(task_aligned_assign);
FASTDET_OP(dynamic_k_assign);

}  // namespace
}  // namespace fastdet::dense
