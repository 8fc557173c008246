#include "common/binding.h"

#include <algorithm>

#include "nms_rotated/nms_rotated.h"

namespace fastdet::rotated {
namespace {

constexpr int64_t kMaxCandidates = 1 << 24, kMaxImages = 65535;
constexpr double kEps = 1e-7;  // as in fastdet/ops/reference/rotated.py

// The shapes of `boxes` and `scores` have been checked.
std::tuple<Tensor, Tensor> suppress(Call& call, const Tensor& boxes, const Tensor& scores,
                                    const std::optional<Tensor>& idxs, double iou_threshold, int64_t kind, int64_t rule,
                                    int64_t images, int64_t best, int64_t limit) {
  const int64_t count = scores.size(scores.dim() - 1);
  call.require_floating("boxes", boxes);
  call.require_dtype("scores", scores, Dtype::Float);
  call.require(count <= kMaxCandidates, "scores may have at most ", kMaxCandidates, " values an image, got ", count);
  call.require(!std::isnan(iou_threshold), "iou_threshold must not be NaN");
  call.require(kind == 0 || kind == 1, "kind must be 0 or 1, got ", kind);
  call.require(rule == 0 || rule == 1, "rule must be 0 or 1, got ", rule);
  // Labels are only compared, so float64 ones go by their bits.
  const Dtype label_dtype = idxs && idxs->scalar_type() == Dtype::Double ? Dtype::Double : Dtype::Long;
  if (idxs) {
    if (label_dtype == Dtype::Long) call.require_integer("idxs", *idxs);
    call.require_shape("idxs", *idxs, {count});
  }

  const Tensor keep = call.empty({images, limit}, Dtype::Long), counts = call.empty({images}, Dtype::Long);
  best = std::min(best, count);
  if (keep.numel() == 0 || best == 0) return {torch::stable::fill_(keep, -1), torch::stable::fill_(counts, 0)};
  const Dtype dtype = math_dtype(boxes.scalar_type());
  run(SuppressParams{.settings = {dtype, Kind(kind), kEps, 0},
                     .rule = Rule(rule),
                     .iou_threshold = iou_threshold,
                     .boxes = call.dense(boxes, dtype).const_data_ptr(),
                     .scores = static_cast<const float*>(call.dense(scores, Dtype::Float).const_data_ptr()),
                     .labels =
                         idxs ? static_cast<const int64_t*>(call.dense(*idxs, label_dtype).const_data_ptr()) : nullptr,
                     .images = static_cast<int>(images),
                     .count = static_cast<int>(count),
                     .per_box = static_cast<int>(count / boxes.size(boxes.dim() - 2)),
                     .best = static_cast<int>(best),
                     .limit = static_cast<int>(limit),
                     .keep = static_cast<int64_t*>(keep.data_ptr()),
                     .counts = static_cast<int64_t*>(counts.data_ptr())},
      call);
  return {keep, counts};
}

Tensor nms_rotated(Tensor boxes, Tensor scores, std::optional<Tensor> idxs, double iou_threshold, int64_t kind,
                   int64_t rule) {
  Call call("nms_rotated", boxes);
  call.require_shape("boxes", boxes, {kAny, 5});
  const int64_t count = boxes.size(0);
  call.require_shape("scores", scores, {count});
  const auto [keep, counts] = suppress(call, boxes, scores, idxs, iou_threshold, kind, rule, 1, count, count);
  Tensor kept = torch::stable::select(keep, 0, 0);
  return torch::stable::narrow(kept, 0, 0, read_count(static_cast<const int64_t*>(counts.const_data_ptr()), call));
}

std::tuple<Tensor, Tensor> nms_rotated_padded(Tensor boxes, Tensor scores, std::optional<Tensor> idxs,
                                              double iou_threshold, int64_t kind, int64_t rule, int64_t max_candidates,
                                              int64_t max_detections) {
  Call call("nms_rotated_padded", boxes);
  call.require_shape("boxes", boxes, {kAny, kAny, 5});
  const int64_t images = boxes.size(0), rows = boxes.size(1);
  call.require(images <= kMaxImages, "boxes may have at most ", kMaxImages, " images, got ", images);
  call.require_shape("scores", scores, {images, kAny});
  call.require(rows > 0 ? scores.size(1) % rows == 0 : scores.size(1) == 0,
               "scores must have the same number of values for each of ", rows, " boxes, got ", shape_of(scores));
  call.require(max_candidates >= 0, "max_candidates must not be negative, got ", max_candidates);
  call.require(max_detections >= 0 && max_detections <= kMaxCandidates, "max_detections must be from 0 to ",
               kMaxCandidates, ", got ", max_detections);
  return suppress(call, boxes, scores, idxs, iou_threshold, kind, rule, images, max_candidates, max_detections);
}

FASTDET_OP(nms_rotated);
FASTDET_OP(nms_rotated_padded);

}  // namespace
}  // namespace fastdet::rotated
