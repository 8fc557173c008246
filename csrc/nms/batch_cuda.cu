// A batch on a GPU, in four launches and with no wait: clear the counters; deal the candidates into a list for each
// image and class; suppress each list in a block of its own; take each image's best picks.
#include <algorithm>

#include "nms/block.h"

namespace fastdet::suppression {
namespace {

constexpr int kDealThreads = 256;
constexpr int kScoresPerThread = 4;

// Lists are in no order. Their ranks are indexed by row, and those of an image's picks by row × classes + class.
template <class S>
struct Lists {
  Rank<S>* candidates;    // [images, classes, rows]
  int* candidate_counts;  // [images, classes]
  Rank<S>* class_picks;   // [images, classes, limit]
  Rank<S>* picks;         // [images, classes × limit]
  int* pick_counts;       // [images]
  int limit;              // the most picks that one class can contribute
};

// Neighbouring threads read neighbouring scores. Bound by bandwidth, since few pass the threshold.
template <class T, class S>
__global__ void __launch_bounds__(kDealThreads)
    deal_kernel(BatchParams params, Rule<T, S> rule, S threshold, Lists<S> lists, unsigned blocks_per_image) {
  const Image<T, S> image{params, blockIdx.x / blocks_per_image};
  const unsigned first = blockIdx.x % blocks_per_image * (kDealThreads * kScoresPerThread) + threadIdx.x;
  int rows[kScoresPerThread], labels[kScoresPerThread];
  S scores[kScoresPerThread];
#pragma unroll
  for (int i = 0; i < kScoresPerThread; ++i) {
    rows[i] = (first + i * kDealThreads) / params.classes;
    labels[i] = (first + i * kDealThreads) % params.classes;
    scores[i] = rows[i] < params.rows ? image.scores(rows[i])[labels[i] * params.class_stride] : threshold;
  }
#pragma unroll
  for (int i = 0; i < kScoresPerThread; ++i) {
    if (!(scores[i] > threshold) || !rule.admits(Box<T>(image.box(rows[i], labels[i])), scores[i])) continue;
    const int64_t list = image.number * params.classes + labels[i];
    lists.candidates[list * params.rows + atomicAdd(&lists.candidate_counts[list], 1)] = make_rank(scores[i], rows[i]);
  }
}

// The list of the block's image and class.
template <class T, class S>
struct ClassList {
  int64_t image;
  int label, count;
  Rank<S>*ranks, *picks;
  const Box<T>* boxes;
  int box_stride;

  __device__ ClassList(const BatchParams& params, const Lists<S>& lists)
      : image(blockIdx.x / params.classes),
        label(blockIdx.x % params.classes),
        count(lists.candidate_counts[blockIdx.x]),
        ranks(lists.candidates + int64_t{blockIdx.x} * params.rows),
        picks(lists.class_picks + int64_t{blockIdx.x} * lists.limit),
        boxes(&Image<T, S>{params, image}.box(0, label)),
        box_stride(Image<T, S>{params, image}.box_stride()) {}

  __device__ Box<T> box(int row) const { return boxes[row * box_stride]; }

  // Adds the first `picked` of `picks` to the image's.
  __device__ void publish(int picked, int classes, const Lists<S>& lists, int& shared_first) const {
    if (threadIdx.x == 0) shared_first = atomicAdd(&lists.pick_counts[image], picked);
    __syncthreads();
    Rank<S>* target = lists.picks + image * classes * lists.limit + shared_first;
    for (int i = threadIdx.x; i < picked; i += kSelectThreads) {
      target[i] = pack_rank<S>(score_bits_of<S>(picks[i]), index_of(picks[i]) * classes + label);
    }
  }
};

template <class T, class S>
struct HardShared {
  Box<T> boxes[kSelectThreads];
  SortShared<Rank<S>> sort;
  SelectShared select;
  unsigned kept_bits[kSelectWarps];
  int first_pick;
};

// Whether any of the list's first `picked` picks suppresses this thread's box.
template <class T, class S>
__device__ __forceinline__ bool is_beaten(const Contender<T>& contender, bool beaten, const ClassList<T, S>& list,
                                          int picked, Box<T>* staged) {
  for (int first = 0; first < picked; first += kSelectThreads) {
    staged[threadIdx.x] = list.box(index_of(list.picks[min(first + static_cast<int>(threadIdx.x), picked - 1)]));
    __syncthreads();
    const int size = min(kSelectThreads, picked - first);
    for (int i = 0; i < size && !beaten; i += kWarpSize) beaten = contender.suppressors(staged + i);
    __syncthreads();
  }
  return beaten;
}

// Takes the list's best 512 at a time, one for each thread, and stops at the limit: the rest are never sorted.
// A batch is tested against the earlier picks, and then its warps settle their boxes in turn.
template <class T, class S>
__global__ void __launch_bounds__(kSelectThreads, 1)
    hard_class_kernel(BatchParams params, T threshold, Lists<S> lists) {
  auto& shared = shared_memory<HardShared<T, S>>();
  const ClassList<T, S> list(params, lists);
  if (list.count == 0) return;
  const int total = min(list.count, params.top_k);
  Rank<S> ceiling = ~Rank<S>{0};
  int picked = 0;
  for (int done = 0; done < total && picked < lists.limit; done += kSelectThreads) {
    const int size = min(kSelectThreads, total - done);
    const Rank<S> floor = floor_of_best(list.ranks, list.count, done + size, shared.select);
    const Rank<S> rank = sort_between(list.ranks, list.count, floor, ceiling, shared.sort);
    ceiling = floor;
    const Box<T> box = rank ? list.box(index_of(rank)) : Box<T>{};
    const Contender<T> contender(box, threshold);
    bool beaten = is_beaten(contender, !rank, list, picked, shared.boxes);

    shared.boxes[threadIdx.x] = box;
    __syncthreads();
    const unsigned rivals =
        beaten ? 0 : contender.suppressors(shared.boxes + warp_index() * kWarpSize, earlier_lanes());
    for (int turn = 0; turn * kWarpSize < size && picked < lists.limit; ++turn) {
      if (turn == warp_index()) {
        const unsigned bits = settle_warp(!beaten, rivals);
        const int number = picked + __popc(bits & earlier_lanes());
        if (lane_index() == 0) shared.kept_bits[turn] = bits;
        if (bits >> lane_index() & 1 && number < lists.limit) list.picks[number] = rank;
      }
      __syncthreads();
      const unsigned kept = shared.kept_bits[turn];
      picked += __popc(kept);
      if (turn < warp_index() && kept && !beaten) beaten = contender.suppressors(shared.boxes + turn * kWarpSize, kept);
    }
  }
  list.publish(min(picked, lists.limit), params.classes, lists, shared.first_pick);
}

template <class S>
struct SoftShared {
  typename BlockBest<Rank<S>>::Shared best;
  SelectShared select;
  int first_pick;
};

template <class T, class S>
__global__ void __launch_bounds__(kSelectThreads)
    soft_class_kernel(BatchParams params, Rule<T, S> rule, Lists<S> lists) {
  auto& shared = shared_memory<SoftShared<S>>();
  const ClassList<T, S> list(params, lists);
  if (list.count == 0) return;
  const Rank<S> floor = floor_of_best(list.ranks, list.count, params.top_k, shared.select);
  for (int i = threadIdx.x; i < list.count; i += kSelectThreads) {
    if (list.ranks[i] < floor) list.ranks[i] = 0;
  }
  const int picked = suppress_softly(
      list.ranks, list.count, lists.limit, rule, [&](int row) { return list.box(row); }, [](int) { return 0; },
      [&](int number, Rank<S> rank) { list.picks[number] = rank; }, shared.best);
  list.publish(picked, params.classes, lists, shared.first_pick);
}

template <class S>
struct OutputShared {
  SortShared<Rank<S>> sort;
  SelectShared select;
};

// A block for each 512 places of an image's output.
template <class T, class S>
__global__ void __launch_bounds__(kSelectThreads) output_kernel(BatchParams params, Lists<S> lists) {
  auto& shared = shared_memory<OutputShared<S>>();
  const Image<T, S> image{params, blockIdx.x};
  const Rank<S>* picks = lists.picks + image.number * params.classes * lists.limit;
  const int count = lists.pick_counts[image.number], total = min(count, params.max_detections);
  const int first = blockIdx.y * kSelectThreads, slot = first + threadIdx.x;
  Rank<S> rank = 0;
  if (first < total) {
    const Rank<S> ceiling = floor_of_best(picks, count, first, shared.select);
    const Rank<S> floor = floor_of_best(picks, count, min(first + kSelectThreads, total), shared.select);
    rank = sort_between(picks, count, floor, ceiling, shared.sort);
  }
  if (slot < params.max_detections) image.write(slot, rank);
  if (slot == 0) params.counts[image.number] = total;
}

template <class T, class S>
void suppress_batch(const BatchParams& params, const Rule<T, S>& rule, Context& context) {
  const int64_t list_count = params.images * params.classes;
  const int limit = std::min({params.rows, params.top_k, params.max_detections});
  int* counters = context.scratch<int>(list_count + params.images);
  const Lists<S> lists{.candidates = context.scratch<Rank<S>>(list_count * params.rows),
                       .candidate_counts = counters,
                       .class_picks = context.scratch<Rank<S>>(list_count * limit),
                       .picks = context.scratch<Rank<S>>(list_count * limit),
                       .pick_counts = counters + list_count,
                       .limit = limit};
  fill_bytes(context, counters, 0, (list_count + params.images) * sizeof(int));
  if (limit > 0) {
    const unsigned blocks_per_image = blocks_for(params.rows * params.classes, kDealThreads * kScoresPerThread);
    launch(context, deal_kernel<T, S>, blocks_for(params.images * blocks_per_image, 1), kDealThreads, 0, params, rule,
           static_cast<S>(params.score_threshold), lists, blocks_per_image);
    if (rule.method == Method::kHard) {
      launch(context, hard_class_kernel<T, S>, blocks_for(list_count, 1), kSelectThreads, sizeof(HardShared<T, S>),
             params, rule.iou_threshold, lists);
    } else {
      launch(context, soft_class_kernel<T, S>, blocks_for(list_count, 1), kSelectThreads, sizeof(SoftShared<S>), params,
             rule, lists);
    }
  }
  const dim3 grid(blocks_for(params.images, 1), blocks_for(std::max(params.max_detections, 1), kSelectThreads));
  launch(context, output_kernel<T, S>, grid, kSelectThreads, sizeof(OutputShared<S>), params, lists);
}

}  // namespace

void run(const BatchParams& params, Context& context) {
  dispatch_rule(params.settings, [&](const auto& rule) { suppress_batch(params, rule, context); });
}

}  // namespace fastdet::suppression
