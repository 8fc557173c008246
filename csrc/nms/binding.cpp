#include "common/binding.h"

#include <algorithm>

#include "nms/nms.h"

namespace fastdet::suppression {
namespace {

constexpr int64_t kMaxBoxes = 1 << 24;
constexpr int64_t kMaxScoresPerImage = 1 << 30;

Settings checked_settings(const Call& call, const Tensor& boxes, const Tensor& scores, int64_t method,
                          double iou_threshold, double sigma = 0, double min_score = 0, int64_t offset = 0) {
  call.require_floating("boxes", boxes);
  call.require_floating("scores", scores);
  call.require(method >= 0 && method <= 3, "method must be from 0 to 3, got ", method);
  call.require(!std::isnan(iou_threshold), "iou_threshold must not be NaN");
  call.require(Method(method) != Method::kGaussian || sigma > 0, "sigma must be positive, got ", sigma);
  call.require(!std::isnan(min_score), "min_score must not be NaN");
  call.require(offset == 0 || offset == 1, "offset must be 0 or 1, got ", offset);
  return {math_dtype(boxes.scalar_type()),
          math_dtype(scores.scalar_type()),
          Method(method),
          iou_threshold,
          sigma,
          min_score,
          static_cast<double>(offset)};
}

// Returns the kept boxes' scores, if suppression is soft, and their indices.
std::tuple<std::optional<Tensor>, Tensor> suppress_list(Call& call, const Settings& settings, const Tensor& boxes,
                                                        const Tensor& scores, const std::optional<Tensor>& idxs,
                                                        int64_t max_output = kMaxBoxes) {
  call.require_shape("boxes", boxes, {kAny, 4});
  const int64_t count = boxes.size(0), limit = std::min(count, max_output);
  call.require(count <= kMaxBoxes, "boxes may have at most ", kMaxBoxes, " rows, got ", count);
  call.require_shape("scores", scores, {count});
  // Labels are only compared, so float64 ones go by their bits.
  const Dtype label_dtype = idxs && idxs->scalar_type() == Dtype::Double ? Dtype::Double : Dtype::Long;
  if (idxs) {
    if (label_dtype == Dtype::Long) call.require_integer("idxs", *idxs);
    call.require_shape("idxs", *idxs, {count});
  }

  Tensor keep = call.empty({limit}, Dtype::Long);
  std::optional<Tensor> kept_scores;
  if (settings.method != Method::kHard) kept_scores = call.empty({limit}, settings.score_dtype);
  if (limit == 0) return {kept_scores, keep};
  const ListParams params{
      .settings = settings,
      .boxes = call.dense(boxes, settings.box_dtype).const_data_ptr(),
      .scores = call.dense(scores, settings.score_dtype).const_data_ptr(),
      .labels = idxs ? static_cast<const int64_t*>(call.dense(*idxs, label_dtype).const_data_ptr()) : nullptr,
      .count = static_cast<int>(count),
      .limit = static_cast<int>(limit),
      .keep = static_cast<int64_t*>(keep.data_ptr()),
      .kept_scores = kept_scores ? kept_scores->data_ptr() : nullptr};
  const int64_t kept = run(params, call);
  if (kept_scores) kept_scores = torch::stable::narrow(*kept_scores, 0, 0, kept);
  return {kept_scores, torch::stable::narrow(keep, 0, 0, kept)};
}

Tensor nms(Tensor boxes, Tensor scores, double iou_threshold) {
  Call call("nms", boxes);
  const Settings settings = checked_settings(call, boxes, scores, int64_t(Method::kHard), iou_threshold);
  return std::get<1>(suppress_list(call, settings, boxes, scores, std::nullopt));
}

Tensor batched_nms(Tensor boxes, Tensor scores, Tensor idxs, double iou_threshold) {
  Call call("batched_nms", boxes);
  const Settings settings = checked_settings(call, boxes, scores, int64_t(Method::kHard), iou_threshold);
  return std::get<1>(suppress_list(call, settings, boxes, scores, idxs));
}

std::tuple<Tensor, Tensor> soft_nms(Tensor boxes, Tensor scores, double iou_threshold, double sigma, double min_score,
                                    int64_t method, int64_t offset, std::optional<Tensor> idxs,
                                    std::optional<int64_t> max_output) {
  Call call("soft_nms", boxes);
  call.require(method >= 1 && method <= 3, "method must be from 1 to 3, got ", method);
  call.require(max_output.value_or(0) >= 0, "max_output must not be negative, got ", max_output.value_or(0));
  const Settings settings = checked_settings(call, boxes, scores, method, iou_threshold, sigma, min_score, offset);
  const auto [kept_scores, keep] = suppress_list(call, settings, boxes, scores, idxs, max_output.value_or(kMaxBoxes));
  return {*kept_scores, keep};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> multiclass_nms_with_indices(
    Tensor boxes, Tensor scores, double score_threshold, double iou_threshold, int64_t max_detections, int64_t method,
    double sigma, double min_score, std::optional<int64_t> top_k, bool class_agnostic) {
  Call call("multiclass_nms", boxes);
  const Settings settings = checked_settings(call, boxes, scores, method, iou_threshold, sigma, min_score);
  call.require_shape("scores", scores, {kAny, kAny, kAny});
  const int64_t images = scores.size(0), rows = scores.size(1), classes = scores.size(2);
  call.require_shape("boxes", boxes, boxes.dim() == 4 ? Sizes{images, rows, classes, 4} : Sizes{images, rows, 4});
  call.require(std::max<int64_t>(classes, 1) <= kMaxScoresPerImage / std::max<int64_t>(rows, 1),
               "scores may have at most ", kMaxScoresPerImage, " values an image, got ", shape_of(scores));
  call.require(!std::isnan(score_threshold), "score_threshold must not be NaN");
  call.require(max_detections >= 0 && max_detections <= kMaxBoxes, "max_detections must be from 0 to ", kMaxBoxes,
               ", got ", max_detections);
  call.require(top_k.value_or(0) >= 0, "top_k must not be negative, got ", top_k.value_or(0));
  call.require(settings.method == Method::kHard || min_score >= 0,
               "min_score must not be negative, since decay would raise a negative score; got ", min_score);

  const Tensor best_boxes = call.empty({images, max_detections, 4}, settings.box_dtype);
  const Tensor best_scores = call.empty({images, max_detections}, settings.score_dtype);
  const Tensor labels = call.empty({images, max_detections}, Dtype::Long);
  const Tensor counts = call.empty({images}, Dtype::Long);
  const Tensor indices = call.empty({images, max_detections}, Dtype::Long);
  if (images == 0) return {best_boxes, best_scores, labels, counts, indices};

  // Scores are most of the input and usually a slice without the background, so they are read where they lie.
  if (scores.scalar_type() != settings.score_dtype) scores = call.dense(scores, settings.score_dtype);
  if (boxes.dim() == 4 && classes > 0 && boxes.stride(2) == 0) boxes = torch::stable::select(boxes, 2, 0);
  run(BatchParams{.settings = settings,
                  .boxes = call.dense(boxes, settings.box_dtype).const_data_ptr(),
                  .scores = scores.const_data_ptr(),
                  .box_per_class = boxes.dim() == 4,
                  .image_stride = scores.stride(0),
                  .row_stride = scores.stride(1),
                  .class_stride = scores.stride(2),
                  .images = images,
                  .rows = classes > 0 ? static_cast<int>(rows) : 0,
                  .classes = static_cast<int>(classes),
                  .score_threshold = score_threshold,
                  .top_k = static_cast<int>(std::min(top_k.value_or(rows), rows)),
                  .max_detections = static_cast<int>(max_detections),
                  .class_agnostic = class_agnostic && classes > 1,
                  .best_boxes = best_boxes.data_ptr(),
                  .best_scores = best_scores.data_ptr(),
                  .labels = static_cast<int64_t*>(labels.data_ptr()),
                  .counts = static_cast<int64_t*>(counts.data_ptr()),
                  .indices = static_cast<int64_t*>(indices.data_ptr())},
      call);
  return {best_boxes, best_scores, labels, counts, indices};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> multiclass_nms(Tensor boxes, Tensor scores, double score_threshold,
                                                          double iou_threshold, int64_t max_detections, int64_t method,
                                                          double sigma, double min_score, std::optional<int64_t> top_k,
                                                          bool class_agnostic) {
  const auto [best_boxes, best_scores, labels, counts, indices] = multiclass_nms_with_indices(
      boxes, scores, score_threshold, iou_threshold, max_detections, method, sigma, min_score, top_k, class_agnostic);
  return {best_boxes, best_scores, labels, counts};
}

FASTDET_OP(nms);
FASTDET_OP(batched_nms);
FASTDET_OP(soft_nms);
FASTDET_OP(multiclass_nms);
FASTDET_OP(multiclass_nms_with_indices);

}  // namespace
}  // namespace fastdet::suppression
