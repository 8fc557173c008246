// The dense assigners on the CPU. A thread owns an image, and runs the steps of steps.h on it in order. A box tests a
// vector of points at a time against its region, scores only those inside, and keeps the best in a short sorted list.
#include "common/cpu.h"

#include <array>
#include <bit>

#include "common/simd_math.h"
#include "dense_assignment/steps.h"

namespace fastdet::dense {
namespace {

template <class T>
class Scan {
 public:
  // The points' coordinates apart, padded with NaN, which is inside nothing.
  Scan(const Batch& batch, Context& context)
      : size_(round_up(batch.point_count, simd::lanes<T>)), xs_(context.scratch<T>(2 * size_)), ys_(xs_ + size_) {
    const Image<T> image{batch, 0};
    std::fill_n(xs_, 2 * size_, std::numeric_limits<T>::quiet_NaN());
    for (int point = 0; point < batch.point_count; ++point) xs_[point] = image.x(point), ys_[point] = image.y(point);
  }

  template <class Visit>
  void each(const Box<T> region, const Visit& visit) const {
    for (int first = 0; first < size_; first += simd::lanes<T>) {
      const auto y = simd::load(ys_ + first);
      uint32_t lanes = simd::bits(y > region.y1) & simd::bits(y < region.y2);
      if (!lanes) continue;
      const auto x = simd::load(xs_ + first);
      lanes &= simd::bits(x > region.x1) & simd::bits(x < region.x2);
      for (; lanes; lanes &= lanes - 1) visit(first + std::countr_zero(lanes));
    }
  }

  template <class RankOf>
  std::array<Rank<T>, kMaxTopK> best(const Box<T>& region, int k, const RankOf& rank_of) const {
    std::array<Rank<T>, kMaxTopK> list{};
    each(region, [&](int point) {
      const Rank<T> rank = rank_of(point, list[k - 1]);
      if (rank <= list[k - 1]) return;
      int place = k - 1;
      for (; place > 0 && list[place - 1] < rank; --place) list[place] = list[place - 1];
      list[place] = rank;
    });
    return list;
  }

  void add(Claims& counter, Claims value) const { counter += value; }

 private:
  int64_t size_;
  T *xs_, *ys_;
};

template <class T>
T focal_sum(const Image<T>& image, int point) {
  using V = simd::Vec<T>;
  const Batch& batch = image.batch;
  const T* logits =
      static_cast<const T*>(batch.scores) + image.number * batch.image_stride + point * batch.point_stride;
  V total{};
  for (int64_t first = 0; first < batch.classes; first += simd::lanes<T>) {
    const int64_t count = std::min<int64_t>(batch.classes - first, simd::lanes<T>);
    V values = simd::broadcast(T(-1e4));  // whose loss is 0
    if (batch.class_stride == 1 && count == simd::lanes<T>) {
      values = simd::load(logits + first);
    } else {
      for (int i = 0; i < count; ++i) values[i] = logits[(first + i) * batch.class_stride];
    }
    total += focal_of_background<T>(values, [](V x) { return simd::exp_to_one(x); });
  }
  return simd::sum(total);
}

template <template <class> class Rule, class Params>
void assign(const char* op, const Params& params, Context& context) {
  const Batch& batch = params.batch;
  for (int64_t image = 0; image < batch.images; ++image) {
    FASTDET_CHECK(batch.gt_counts[image] >= 0 && batch.gt_counts[image] <= batch.max_boxes, op,
                  ": gt_counts must be from 0 to ", batch.max_boxes, ", the size of gt_boxes, got ",
                  batch.gt_counts[image]);
  }
  dispatch_math(batch.dtype, [&]<class T>(T) {
    const Scan<T> scan(batch, context);
    auto* claims = context.scratch<Claims>(batch.images * batch.point_count);
    auto* point_terms = context.scratch<T>(batch.images * batch.point_count);
    parallel_tasks(batch.images, thread_count(), [&](int64_t image, int) {
      const Rule<T> rule{{batch, image}, params, point_terms};
      for (int point = 0; point < batch.point_count; ++point) prepare_point(rule, claims, point, focal_sum<T>);
      for (int box = 0; box < rule.box_count(); ++box) claim_points(rule, claims, box, scan);
      for (int point = 0; point < batch.point_count; ++point) resolve_point(rule, claims, point);
      if constexpr (!Rule<T>::kDynamic) {
        for (int box = 0; box < rule.box_count(); ++box) normalise_box(rule, box, scan);
      }
    });
  });
}

}  // namespace

void run(const TaskAlignedParams& params, Context& context) {
  assign<TaskAligned>("task_aligned_assign", params, context);
}

void run(const DynamicKParams& params, Context& context) { assign<DynamicK>("dynamic_k_assign", params, context); }

}  // namespace fastdet::dense
