// The dense assigners on the GPU, with a launch for each step of steps.h. A thread prepares each point, a warp claims
// each box's best points, and a thread resolves each point's claims. Task-aligned assignment then normalises with a
// warp for each box. A warp reads 32 neighbouring points at a time, and keeps its best in registers, sorted, one in
// each lane. Ranks are unique and claims are integer sums, so the order of the atomics does not change the result.
#include "common/select.h"
#include "dense_assignment/steps.h"

namespace fastdet::dense {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarpSize;

template <class R>
__device__ __forceinline__ R from_lane(R rank, int lane) {
  R result = __shfl_sync(kFullWarp, static_cast<unsigned long long>(rank), lane);
  if constexpr (sizeof(R) > 8) result |= R{__shfl_sync(kFullWarp, static_cast<unsigned>(rank >> 64), lane)} << 64;
  return result;
}

template <class T>
struct WarpList {
  Rank<T> own = 0;

  __device__ __forceinline__ Rank<T> operator[](int place) const { return from_lane(own, place); }

  __device__ __forceinline__ void insert(Rank<T> rank) {
    const Rank<T> before = from_lane(own, max(lane_index() - 1, 0));
    if (rank > own) own = lane_index() > 0 && rank > before ? before : rank;
  }
};

// Every lane of the warp calls each function.
template <class T>
struct Scan {
  const Image<T>& image;

  __device__ __forceinline__ bool holds(const Box<T>& region, int point) const {
    return point < image.batch.point_count && is_inside(region, image.x(point), image.y(point));
  }

  template <class Visit>
  __device__ __forceinline__ void each(const Box<T>& region, const Visit& visit) const {
    for (int point = lane_index(); point < image.batch.point_count; point += kWarpSize) {
      if (holds(region, point)) visit(point);
    }
  }

  template <class RankOf>
  __device__ __forceinline__ WarpList<T> best(const Box<T>& region, int k, const RankOf& rank_of) const {
    WarpList<T> list;
    Rank<T> floor = 0;
    for (int first = 0; first < image.batch.point_count; first += kWarpSize) {
      const int point = first + lane_index();
      const Rank<T> rank = holds(region, point) ? rank_of(point, floor) : 0;
      for (unsigned lanes = __ballot_sync(kFullWarp, rank > floor); lanes;) {
        list.insert(from_lane(rank, __ffs(lanes) - 1));
        floor = list[k - 1];
        lanes &= (lanes - 1) & __ballot_sync(kFullWarp, rank > floor);
      }
    }
    return list;
  }

  __device__ __forceinline__ void add(Claims& counter, Claims value) const {
    if (lane_index() == 0) atomicAdd(&counter, value);
  }
};

template <class T>
struct FocalSum {
  __device__ __forceinline__ T operator()(const Image<T>& image, int point) const {
    T total = 0;
    for (int64_t label = 0; label < image.batch.classes; ++label) {
      total += focal_of_background<T>(image.score(point, label), [](T x) { return std::exp(x); });
    }
    return total;
  }
};

enum class Step { kPrepare, kClaim, kResolve, kNormalise };

// The launch bounds ask for an occupancy of one block for each SM, so that the compiler never spills to fit more.
template <class Rule, Step S, class T>
__global__ void __launch_bounds__(kThreads, 1)
    point_kernel(typename Rule::Params params, Claims* claims, T* point_terms) {
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x, image = at / params.batch.point_count;
  if (image >= params.batch.images) return;
  const Rule rule{{params.batch, image}, params, point_terms};
  const int point = at % params.batch.point_count;
  if constexpr (S == Step::kPrepare) prepare_point(rule, claims, point, FocalSum<T>{});
  if constexpr (S == Step::kResolve) resolve_point(rule, claims, point);
}

template <class Rule, Step S, class T>
__global__ void __launch_bounds__(kThreads, 1)
    box_kernel(typename Rule::Params params, Claims* claims, T* point_terms) {
  const int64_t at = int64_t{blockIdx.x} * kWarps + warp_index(), image = at / params.batch.max_boxes;
  if (image >= params.batch.images) return;
  const Rule rule{{params.batch, image}, params, point_terms};
  const int box = at % params.batch.max_boxes;
  if (box >= rule.box_count()) return;
  if constexpr (S == Step::kClaim) claim_points(rule, claims, box, Scan<T>{rule});
  if constexpr (S == Step::kNormalise) normalise_box(rule, box, Scan<T>{rule});
}

template <class Rule, class T>
void assign(const typename Rule::Params& params, Context& context) {
  const int64_t points = params.batch.images * params.batch.point_count;
  auto* claims = context.scratch<Claims>(points);
  auto* point_terms = context.scratch<T>(points);
  const auto step = [&](auto kernel, unsigned blocks) {
    if (blocks) launch(context, kernel, blocks, kThreads, 0, params, claims, point_terms);
  };
  const unsigned point_blocks = blocks_for(points, kThreads);
  const unsigned box_blocks = blocks_for(params.batch.images * params.batch.max_boxes, kWarps);
  step(point_kernel<Rule, Step::kPrepare, T>, point_blocks);
  step(box_kernel<Rule, Step::kClaim, T>, box_blocks);
  step(point_kernel<Rule, Step::kResolve, T>, point_blocks);
  if constexpr (!Rule::kDynamic) step(box_kernel<Rule, Step::kNormalise, T>, box_blocks);
}

}  // namespace

void run(const TaskAlignedParams& params, Context& context) {
  dispatch_math(params.batch.dtype, [&]<class T>(T) { assign<TaskAligned<T>, T>(params, context); });
}

void run(const DynamicKParams& params, Context& context) {
  dispatch_math(params.batch.dtype, [&]<class T>(T) { assign<DynamicK<T>, T>(params, context); });
}

}  // namespace fastdet::dense
