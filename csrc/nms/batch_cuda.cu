// Multi-class NMS of a batch on the GPU, with no synchronisation with the CPU. The candidates of one image and class
// form a list. The usual phases are:
//
// 1. Binning. A thread reads four scores, and appends those that pass the threshold to their lists.
// 2. Merging, only if classes suppress each other. A block moves one class's best candidates into its image's list.
// 3. Suppression. A block owns one list, and runs hard.h or soft.h on it. Spare blocks help with hard NMS's IoU tests.
// 4. Output. The blocks of an image sort its picks, write the best, and pad the rest.
//
// A few long lists of which most boxes are wanted, such as an RPN's levels, would leave most of the GPU idle in phase
// 3. For them, strips.h replaces phases 1 to 3.
//
// Atomics append to the lists in any order. The result is still deterministic, because ranks (common/rank.h) are unique
// and every later step selects or sorts by rank. docs/design/nms.md has a diagram.
#include "nms/hard.h"
#include "nms/soft.h"
#include "nms/strips.h"

namespace fastdet::suppression {
namespace {

constexpr int kBinThreads = 256;
constexpr int kScoresPerThread = 4;
constexpr int kMaxGroupBlocks = ceil_div(hard::tiles_before(kSelectWarps), kSelectWarps);  // one tile for each warp
constexpr int kBatchStrip = 2 * strips::kChunk;  // its pairs take 512 KB for each list

template <class T, class S>
struct Batch {
  BatchParams params;
  Rule<T, S> rule;
  S threshold;

  __device__ Rows<T, S> rows(unsigned list) const {
    const Image<T, S> image{params, list / params.classes};
    const int label = list % params.classes;
    return {&image.box(0, label), image.scores(0) + label * params.class_stride, nullptr, image.box_stride(),
            params.row_stride};
  }
  // The per-list kernels take the scores from the ranks, so they read only the boxes.
  __device__ Rows<T, S> rows_in_blocks(unsigned list) const {
    if (!params.class_agnostic) return rows(list);
    const unsigned rows_per_box = params.box_per_class ? 1 : params.classes;
    return {&Image<T, S>{params, list}.box(0, 0), nullptr, nullptr, 1, 0, rows_per_box};
  }
  __device__ bool admits(const Box<T>& box, S score) const { return score > threshold && rule.admits(box, score); }
};

// The candidates of each list, unordered. A rank's index is the candidate's row.
template <class S>
struct Candidates {
  Rank<S>* ranks;  // [lists, capacity]
  int* counts;     // [lists]
  int capacity, top_k;

  __device__ Rank<S>* of_list(int64_t list) const { return ranks + list * capacity; }
};

template <class S>
__device__ __forceinline__ Rank<S> indexed_in_image(Rank<S> rank, int classes, int label) {
  return pack_rank<S>(score_bits_of<S>(rank), index_of(rank) * classes + label);
}

template <class S>
struct Picks {
  Rank<S>* of_lists;   // [images, classes, limit], indexed by row
  Rank<S>* of_images;  // [images, classes × limit], in no order, indexed by row × classes + class
  int* counts;         // [images]
  int classes;         // 1 where the classes are merged
  int limit;           // the most that one class can contribute

  __device__ Rank<S>* of_list(unsigned list) const { return of_lists + int64_t{list} * limit; }
  __device__ Rank<S>* of_image(unsigned image) const { return of_images + int64_t{image} * classes * limit; }

  __device__ void start(unsigned list) const {
    if (list % classes == 0) counts[list / classes] = 0;
  }

  __device__ void keep(unsigned list, int number, Rank<S> rank) const {
    if (number < limit) of_list(list)[number] = rank;
  }

  // A block adds the list's first `count` picks to its image's.
  __device__ void finish(unsigned list, int count, int& shared_first) const {
    count = min(count, limit);
    if (threadIdx.x == 0) shared_first = atomicAdd(&counts[list / classes], count);
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      of_image(list / classes)[shared_first + i] = indexed_in_image<S>(of_list(list)[i], classes, list % classes);
    }
  }
};

// Reads of the scores are coalesced. Bound by bandwidth, since few pass the threshold.
template <class T, class S>
__global__ void __launch_bounds__(kBinThreads)
    bin_candidates_by_class_kernel(Batch<T, S> batch, Candidates<S> candidates, unsigned blocks_per_image) {
  const BatchParams& params = batch.params;
  const Image<T, S> image{params, blockIdx.x / blocks_per_image};
  const unsigned first = blockIdx.x % blocks_per_image * (kBinThreads * kScoresPerThread) + threadIdx.x;
  int rows[kScoresPerThread], labels[kScoresPerThread];
  S scores[kScoresPerThread];
#pragma unroll
  for (int i = 0; i < kScoresPerThread; ++i) {
    rows[i] = (first + i * kBinThreads) / params.classes;
    labels[i] = (first + i * kBinThreads) % params.classes;
    scores[i] = rows[i] < params.rows ? image.scores(rows[i])[labels[i] * params.class_stride] : batch.threshold;
  }
#pragma unroll
  for (int i = 0; i < kScoresPerThread; ++i) {
    if (!(scores[i] > batch.threshold) || !batch.admits(Box<T>(image.box(rows[i], labels[i])), scores[i])) continue;
    const int64_t list = image.number * params.classes + labels[i];
    candidates.of_list(list)[atomicAdd(&candidates.counts[list], 1)] = make_rank(scores[i], rows[i]);
  }
}

struct MergeShared {
  SelectShared select;
  int next;
};

// A block adds the best of one class to its image's list.
template <class S>
__global__ void __launch_bounds__(kSelectThreads)
    merge_classes_kernel(Candidates<S> by_class, int classes, Candidates<S> merged) {
  auto& shared = shared_memory<MergeShared>();
  const int count = by_class.counts[blockIdx.x], image = blockIdx.x / classes, label = blockIdx.x % classes;
  if (count == 0) return;
  if (threadIdx.x == 0) shared.next = atomicAdd(&merged.counts[image], min(count, by_class.top_k));
  __syncthreads();
  const Rank<S> floor = floor_of_best(by_class.of_list(blockIdx.x), count, by_class.top_k, shared.select);
  for_each_rank(by_class.of_list(blockIdx.x), count, [&](Rank<S> rank) {
    if (rank >= floor) merged.of_list(image)[atomicAdd(&shared.next, 1)] = indexed_in_image<S>(rank, classes, label);
  });
}

// Two blocks fit an SM with 64 registers for each thread, which is too few for fp64.
template <class T, class S>
constexpr int kResidentLists = sizeof(T) == 4 && sizeof(S) == 4 ? 2 : 1;

template <class Shared>
struct ListShared {
  Shared suppression;
  SelectShared select;
  int first_pick;
};

// Global memory for each list's block group, which has up to gridDim.y blocks. For an SSD's best 400 boxes in a
// simulated GTX 1080, the kernel takes 46,000 cycles with one block, which is bound by the instructions of the pairs,
// and 26,000 with a block group.
struct BlockGroupScratch {
  unsigned* tiles;  // [lists, kTileWords], if they have several blocks
  int* finished;    // [lists]
};

// Takes the list's best candidates up to 512 at a time, and stops at the limit: the rest are never sorted. Where the
// GPU has blocks to spare, a block group tests the first batch, which is usually the only one.
template <class T, class S>
__global__ void __launch_bounds__(kSelectThreads, kResidentLists<T, S>)
    hard_class_kernel(Batch<T, S> batch, BlockGroupScratch group_scratch, Candidates<S> candidates, Picks<S> picks) {
  constexpr int kMinBatch = 448;  // the slack saves a pass of the selection
  auto& shared = shared_memory<ListShared<hard::Shared<T, S>>>();
  const unsigned list = blockIdx.x;
  const int count = candidates.counts[list], total = min(count, candidates.top_k);
  const int useful_blocks = ceil_div(hard::tiles_before(ceil_div(min(total, kSelectThreads), kWarpSize)), kSelectWarps);
  int group_size = min(useful_blocks, static_cast<int>(gridDim.y));
  if (static_cast<int>(blockIdx.y) >= group_size) return;
  const hard::IouTest<T> test(batch.rule.iou_threshold);
  const Rank<S>* ranks = candidates.of_list(list);
  const Rows<T, S> rows = batch.rows_in_blocks(list);
  Rank<S> ceiling = ~Rank<S>{0};
  int picked = 0;
  for (int done = 0; done < total && picked < picks.limit;) {
    const int wanted = min(total - done, kMinBatch);
    const Rank<S> floor = floor_of_best(ranks, count, done + wanted, shared.select, kSelectThreads - wanted);
    const auto sorted = sort_between(ranks, count, floor, ceiling, shared.suppression.sort);
    const int size = min(sorted.count, total - done);
    const bool alive = hard::stage(rows, sorted.rank, size, picks.of_list(list), picked, test, shared.suppression);
    const hard::BlockGroup block_group{group_size > 1 ? static_cast<int>(blockIdx.y) : 0, group_size,
                                       group_size > 1 ? group_scratch.tiles + list * hard::kTileWords : nullptr,
                                       group_scratch.finished + list};
    if (!hard::test_tiles(size, test, block_group, shared.suppression)) return;
    const KeepMask keep_mask = hard::resolve(alive, shared.suppression);
    if (keep_mask.is_kept()) picks.keep(list, picked + keep_mask.before, sorted.rank);
    ceiling = floor, done += size, picked += keep_mask.total, group_size = 1;
  }
  picks.finish(list, picked, shared.first_pick);
}

template <class T, class S>
__global__ void __launch_bounds__(kSelectThreads, kResidentLists<T, S>)
    soft_class_kernel(Batch<T, S> batch, OverlapFilter<T> filter, Candidates<S> candidates, Picks<S> picks) {
  auto& shared = shared_memory<ListShared<soft::Shared<T, S>>>();
  const unsigned list = blockIdx.x;
  const int count = candidates.counts[list];
  if (count == 0) return;
  Rank<S>* ranks = candidates.of_list(list);
  soft::RemainingBoxes<T, S, 1> remaining(batch.rows_in_blocks(list), ranks, count,
                                          floor_of_best(ranks, count, candidates.top_k, shared.select));
  const auto emit = [&](int number, Rank<S> rank) { picks.keep(list, number, rank); };
  picks.finish(list, soft::suppress(remaining, picks.limit, batch.rule, filter, emit, shared.suppression),
               shared.first_pick);
}

template <class S>
struct OutputShared {
  static constexpr int kMaxCounted = (32 << 10) / sizeof(Rank<S>);

  union {
    SortShared<Rank<S>> sort;
    alignas(16) Rank<S> counted[kMaxCounted];
  };
  SelectShared select;
};

// A warp for each pick counts the picks that outrank it, which gives its place in the output.
template <class T, class S>
__device__ __forceinline__ void output_by_counting(const Image<T, S>& image, const Rank<S>* ranks, int count,
                                                   OutputShared<S>& shared) {
  if (static_cast<int>(blockIdx.y) * kSelectWarps >= count) return;
#pragma unroll 4
  for (int i = threadIdx.x; i < round_up(count, kCountStep<kWarpSize, Rank<S>>); i += kSelectThreads)
    shared.counted[i] = i < count ? ranks[i] : 0;
  __syncthreads();
  for (int i = blockIdx.y * kSelectWarps + warp_index(); i < count; i += gridDim.y * kSelectWarps) {
    const int place = count_better<kWarpSize>(shared.counted, count, shared.counted[i]);
    if (lane_index() == 0 && place < image.params.max_detections) image.write(place, shared.counted[i]);
  }
}

// The blocks along y work on the same image. Counting has one barrier, but its work grows as the square of the picks.
// So it serves where the GPU has blocks to spare, as at batch 1. Otherwise a block selects and sorts each 512 places of
// the output.
template <class T, class S>
__global__ void __launch_bounds__(kSelectThreads) output_kernel(BatchParams params, Picks<S> picks) {
  constexpr int kMaxComparisons = 8192;  // for a warp
  auto& shared = shared_memory<OutputShared<S>>();
  const Image<T, S> image{params, blockIdx.x};
  const Rank<S>* ranks = picks.of_image(blockIdx.x);
  const int count = picks.counts[image.number], total = min(count, params.max_detections);
  const int first = blockIdx.y * kSelectThreads, slot = first + threadIdx.x;
  if (slot == 0) params.counts[image.number] = total;
  if (slot >= total && slot < params.max_detections) image.write(slot, 0);
  if (count <= shared.kMaxCounted && ceil_div(count, gridDim.y * kSelectWarps) * count <= kMaxComparisons)
    return output_by_counting(image, ranks, count, shared);
  if (first >= total) return;
  const int size = min(kSelectThreads, total - first);
  const Rank<S> ceiling = floor_of_best(ranks, count, first, shared.select);
  const Rank<S> floor = floor_of_best(ranks, count, first + size, shared.select, kSelectThreads - size);
  const Rank<S> rank = sort_between(ranks, count, floor, ceiling, shared.sort).rank;
  if (slot < total) image.write(slot, rank);
}

// In this order: each image's picks, each class's candidates and finished blocks, and each image's merged candidates.
int64_t counter_count(const BatchParams& params) { return 2 * params.images * (1 + params.classes); }

template <class T, class S>
void suppress_in_blocks(const Batch<T, S>& batch, const Picks<S>& picks, Context& context) {
  const BatchParams& params = batch.params;
  const int64_t class_lists = params.images * params.classes, lists = params.images * picks.classes;
  int* counters = picks.counts + params.images;
  Candidates<S> candidates{context.scratch<Rank<S>>(class_lists * params.rows), counters, params.rows, params.top_k};
  fill_bytes(context, picks.counts, 0, counter_count(params) * sizeof(int));
  if (picks.limit == 0) return;
  const unsigned blocks_per_image = blocks_for(params.rows * params.classes, kBinThreads * kScoresPerThread);
  launch(context, bin_candidates_by_class_kernel<T, S>, blocks_for(params.images * blocks_per_image, 1), kBinThreads, 0,
         batch, candidates, blocks_per_image);
  if (params.class_agnostic) {
    const int capacity = params.top_k * params.classes;
    const Candidates<S> merged{context.scratch<Rank<S>>(lists * capacity), counters + 2 * class_lists, capacity,
                               capacity};
    launch(context, merge_classes_kernel<S>, blocks_for(class_lists, 1), kSelectThreads, sizeof(MergeShared),
           candidates, params.classes, merged);
    candidates = merged;
  }
  if (batch.rule.method != Method::kHard) {
    return launch(context, soft_class_kernel<T, S>, blocks_for(lists, 1), kSelectThreads,
                  sizeof(ListShared<soft::Shared<T, S>>), batch, OverlapFilter<T>(batch.rule), candidates, picks);
  }
  const int group_size =
      std::clamp<int64_t>(kResidentLists<T, S> * context.multiprocessors / lists, 1, kMaxGroupBlocks);
  const BlockGroupScratch group_scratch{context.scratch<unsigned>(group_size > 1 ? lists * hard::kTileWords : 0),
                                        counters + class_lists};
  launch(context, hard_class_kernel<T, S>, dim3(blocks_for(lists, 1), group_size), kSelectThreads,
         sizeof(ListShared<hard::Shared<T, S>>), batch, group_scratch, candidates, picks);
}

// Strips sort every row and test every pair, so they pay only where a block would need several batches for each list,
// and the lists are too few to fill the GPU.
bool suits_strips(const BatchParams& params, int limit, const Context& context) {
  return params.settings.method == Method::kHard && !params.class_agnostic && params.top_k > kSelectThreads &&
         params.rows <= 4 * limit && params.images * params.classes <= 2 * context.multiprocessors;
}

template <class T, class S>
void suppress_batch(const BatchParams& params, const Rule<T, S>& rule, Context& context) {
  const Batch<T, S> batch{params, rule, static_cast<S>(params.score_threshold)};
  const int classes = params.class_agnostic ? 1 : params.classes;
  const int64_t lists = params.images * classes;
  const int limit = std::min(std::min(params.rows, params.top_k) * (params.class_agnostic ? params.classes : 1),
                             params.max_detections);
  const Picks<S> picks{.of_lists = context.scratch<Rank<S>>(lists * limit),
                       .of_images = context.scratch<Rank<S>>(lists * limit),
                       .counts = context.scratch<int>(counter_count(params)),
                       .classes = classes,
                       .limit = limit};
  if (suits_strips(params, limit, context)) {
    const strips::Shape shape{
        .lists = static_cast<int>(lists), .rows = params.rows, .best = params.top_k, .strip = kBatchStrip};
    strips::suppress(batch, picks, shape, rule, context);
  } else {
    suppress_in_blocks(batch, picks, context);
  }
  const unsigned spare =
      std::min(context.multiprocessors / params.images, ceil_div(int64_t{classes} * limit, kSelectWarps));
  const dim3 grid(blocks_for(params.images, 1),
                  std::max({blocks_for(params.max_detections, kSelectThreads), spare, 1u}));
  launch(context, output_kernel<T, S>, grid, kSelectThreads, sizeof(OutputShared<S>), params, picks);
}

}  // namespace

void run(const BatchParams& params, Context& context) {
  dispatch_rule(params.settings, [&](const auto& rule) { suppress_batch(params, rule, context); });
}

}  // namespace fastdet::suppression
