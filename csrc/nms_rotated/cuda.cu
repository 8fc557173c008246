// NMS of rotated boxes on the GPU. A first launch computes each box's shape and upright bounds, with a thread for each
// box. The kernels of nms/strips.h then sort the boxes and resolve each strip, and see only the bounds. The test of a
// strip's pairs differs: a thread owns one box and queues the pairs whose bounds intersect, and its block divides the
// queued overlaps evenly. Under the fast rule any overlap removes a box, so no mask is stored and resolving only
// collects the survivors.
//
// The queue's order varies, but its results are combined by OR, so the output is deterministic.
#include "common/rotated_cuda.h"

#include "nms/strips.h"
#include "nms_rotated/nms_rotated.h"

namespace fastdet::rotated {
namespace {

namespace strips = suppression::strips;
using Sorted = strips::SortedLists<float, float>;

constexpr int kMaxEarlierBlocks = 128;  // that divide the boxes of earlier strips

// As the sort takes them.
struct Candidates {
  Box<float>* bounds;  // [images, count / per_box]
  float* scores;       // [images, count]: NaN for a bad box too
  const int64_t* labels;
  int count, per_box;

  __device__ int64_t first_box(int image) const { return int64_t{image} * (count / per_box); }
  __device__ suppression::Rows<float, float> rows(int image) const {
    return {bounds + first_box(image), scores + int64_t{image} * count, labels, 1, 1, unsigned(per_box)};
  }
  __device__ bool admits(const Box<float>&, float score) const { return score == score; }
};

struct PaddedIndices {
  int64_t *indices, *counts;
  int limit;

  __device__ void start(int) const {}
  __device__ void keep(int image, int number, Rank<float> rank) const {
    if (number < limit) indices[int64_t{image} * limit + number] = index_of(rank);
  }
  __device__ void finish(int image, int count, int&) const {
    if (threadIdx.x == 0) counts[image] = min(count, limit);
    for (int i = count + threadIdx.x; i < limit; i += blockDim.x) indices[int64_t{image} * limit + i] = -1;
  }
};

// A thread for each score, and for the box with the same number.
template <class Overlap, class T = typename Overlap::T>
__global__ void __launch_bounds__(kThreads)
    prepare_kernel(Overlap overlap, SuppressParams params, T scale, Candidates out, typename Overlap::Shape* shapes) {
  const int image = blockIdx.y, i = blockIdx.x * kThreads + threadIdx.x;
  if (i >= params.count) return;
  const int64_t first = out.first_box(image), at = int64_t{image} * params.count + i;
  out.scores[at] = params.scores[at] + float(nan_if_bad<T>(box_at<T>(params.boxes, first + i / params.per_box)));
  if (i >= params.count / params.per_box) return;
  const auto shape = overlap.shape(box_at<T>(params.boxes, first + i));
  shapes[first + i] = shape;
  out.bounds[first + i] = in_fp32(overlap.bounds(shape, scale));
}

// The box at each place, or -1 where no candidate is. A rank says so too, but only until its box is suppressed.
__global__ void __launch_bounds__(kThreads) find_boxes_kernel(Sorted sorted, int per_box, int* __restrict__ box_rows) {
  const int place = blockIdx.x * kThreads + threadIdx.x;
  if (place >= sorted.size) return;
  const Rank<float> rank = sorted.ranks[sorted.at(blockIdx.y, place)];
  box_rows[sorted.at(blockIdx.y, place)] = score_bits_of<float>(rank) ? static_cast<int>(index_of(rank)) / per_box : -1;
}

struct PairsShared {
  Box<float> bounds[kWarpSize];
  int64_t labels[kWarpSize];
  int better_rows[kWarpSize], own_rows[kThreads];
  unsigned hits[kThreads];
  PairQueue queue;
};

// A thread has one box of the strip, and its block tests it against 32 better ones at a time. The first blocks in x
// take those from the strip, and the others from the earlier strips.
template <class Overlap, class Shape = typename Overlap::Shape>
__global__ void __launch_bounds__(kThreads, 1)
    test_pairs_kernel(Overlap overlap, SuppressParams params, typename Overlap::T threshold, Sorted sorted,
                      strips::Strip strip, const int* __restrict__ box_rows, const Shape* __restrict__ shapes) {
  auto& shared = shared_memory<PairsShared>();
  const int image = blockIdx.z, word = blockIdx.x, words = ceil_div(strip.size, kWarpSize), top = blockIdx.y * kThreads;
  const bool is_inside = word < words, is_greedy = params.rule == Rule::kGreedy;
  if (is_inside && word * kWarpSize >= top + kThreads) return;
  const int kept = sorted.kept_counts[image];
  box_rows += sorted.at(image, 0), shapes += int64_t{image} * (params.count / params.per_box);
  if (kept >= params.limit || box_rows[strip.first + top] < 0) return;  // candidates come first

  const int row = top + threadIdx.x, place = strip.first + min(row, strip.size - 1), own_row = box_rows[place];
  const Box<float> bounds = sorted.boxes[sorted.at(image, place)];
  const int64_t label = sorted.labels ? sorted.labels[sorted.at(image, place)] : 0;
  shared.own_rows[threadIdx.x] = own_row, shared.hits[threadIdx.x] = 0;

  int first = is_inside ? strip.first + word * kWarpSize : (word - words) * kWarpSize;
  const int end = is_inside ? min(first + kWarpSize, sorted.size) : is_greedy ? kept : strip.first;
  for (; first < end; first += is_inside ? kWarpSize : (gridDim.x - words) * kWarpSize) {
    if (threadIdx.x < kWarpSize) {
      int better = min(first + static_cast<int>(threadIdx.x), end - 1);
      if (is_greedy && !is_inside) better = sorted.kept[sorted.at(image, better)];
      shared.bounds[threadIdx.x] = sorted.boxes[sorted.at(image, better)];
      shared.better_rows[threadIdx.x] = box_rows[better];
      if (sorted.labels) shared.labels[threadIdx.x] = sorted.labels[sorted.at(image, better)];
    }
    __syncthreads();
    const bool is_open = row < strip.size && own_row >= 0 && !shared.hits[threadIdx.x];
    unsigned near = is_open ? lowest_bits(min(place, end) - first) : 0;
    if (near) near &= suppression::intersection_mask<kWarpSize>(bounds, shared.bounds);
    for (unsigned left = sorted.labels ? near : 0; left; left &= left - 1) {
      if (shared.labels[__ffs(left) - 1] != label) near ^= left & -left;
    }
    for_each_pair(near, shared.queue, [&](int thread, int i) {
      const Shape better = shapes[shared.better_rows[i]], worse = shapes[shared.own_rows[thread]];
      if (overlap.value(better, worse) > threshold) atomicOr(&shared.hits[thread], 1u << i);
    });
  }

  const unsigned hits = shared.hits[threadIdx.x];
  if (hits && is_inside && is_greedy) {
    strip.words_of(image, row)[word * strip.size] = hits;
    atomicOr(&sorted.written_words(image, word / strips::kChunkWords, place), 1u << word % strips::kChunkWords);
  } else if (hits) {
    sorted.ranks[sorted.at(image, place)] = 0;
  }
}

template <class Overlap, class T = typename Overlap::T>
void suppress(const Overlap& overlap, const SuppressParams& params, Context& context) {
  const int64_t images = params.images, boxes = images * (params.count / params.per_box);
  const Candidates candidates{context.scratch<Box<float>>(boxes), context.scratch<float>(images * params.count),
                              params.labels, params.count, params.per_box};
  auto* shapes = context.scratch<typename Overlap::Shape>(boxes);
  launch(context, prepare_kernel<Overlap>, dim3(blocks_for(params.count, kThreads), images), kThreads, 0, overlap,
         params, T(Overlap::scale_for(params.iou_threshold)), candidates, shapes);

  const PaddedIndices output{params.keep, params.counts, params.limit};
  const strips::Shape shape{.lists = params.images,
                            .rows = params.count,
                            .best = params.best,
                            .strip = (images == 1 ? strips::kMaxChunks : 2) * strips::kChunk,
                            .has_labels = params.labels != nullptr};
  const Sorted sorted = strips::sort<float, float>(candidates, output, shape, context);
  int* box_rows = context.scratch<int>(images * params.best);
  launch(context, find_boxes_kernel, dim3(blocks_for(params.best, kThreads), images), kThreads, 0, sorted,
         params.per_box, box_rows);
  strips::for_each_strip(sorted, output, shape, context, [&](const strips::Strip& strip) {
    const unsigned across = ceil_div(strip.size, kWarpSize) + std::min(strip.first / kWarpSize, kMaxEarlierBlocks);
    launch(context, test_pairs_kernel<Overlap>, dim3(across, blocks_for(strip.size, kThreads), images), kThreads,
           sizeof(PairsShared), overlap, params, T(params.iou_threshold), sorted, strip, box_rows, shapes);
  });
}

}  // namespace

void run(const SuppressParams& params, Context& context) {
  dispatch<OneLane>(params.settings, [&](const auto& overlap) { suppress(overlap, params, context); });
}

int64_t read_count(const int64_t* count, Context& context) { return read_back(context, count); }

}  // namespace fastdet::rotated
