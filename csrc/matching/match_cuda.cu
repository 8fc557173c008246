// Matching of priors to boxes on the GPU. A thread owns one prior, and its block holds the image's boxes in shared
// memory, a tile at a time. The first launch matches by threshold, and finds each box's best IoU. If matches are
// forced, a second launch computes the IoUs again, rather than store them, to find the priors that reach it. For
// bipartite matching, a third launch resolves conflicts, with a block for each image.
//
// IoUs are never negative, so their bits order as they do. The only atomic is an integer atomicMax, whose result does
// not depend on the order of the threads.
#include "common/select.h"
#include "matching/matching.h"

namespace fastdet::matching {
namespace {

constexpr int kThreads = 256;

// All zero at the start. An index is stored inverted, so that atomicMax finds the lowest and 0 is none.
template <class T>
struct Claims {
  Bits<T>* best_iou;     // [images, max_boxes]; for bipartite, 0 again once the box holds a prior
  Bits<T>* holder_iou;   // [images, prior_count]; this and the rest are for bipartite only
  unsigned* best_prior;  // [images, max_boxes]
  unsigned* holder;      // [images, prior_count]: the box that holds the prior

  __device__ Claims of_image(const MatchParams& params, int64_t image) const {
    const int64_t boxes = image * params.max_boxes, priors = image * params.prior_count;
    if (params.force != Force::kBipartite) return {best_iou + boxes};
    return {best_iou + boxes, holder_iou + priors, best_prior + boxes, holder + priors};
  }
};

template <class T>
struct TileShared {
  Box<T> boxes[kThreads];
  Bits<T> best_iou[kThreads];
};

struct Place {
  int64_t image;
  int prior;
  bool exists;

  __device__ explicit Place(const MatchParams& params) {
    const unsigned blocks_per_image = ceil_div(params.prior_count, kThreads);
    image = blockIdx.x / blocks_per_image;
    prior = blockIdx.x % blocks_per_image * kThreads + threadIdx.x;
    exists = prior < params.prior_count;
  }
};

// Matches by threshold, and finds each box's best IoU if that will be needed. Bound by arithmetic.
template <class T>
__global__ void __launch_bounds__(kThreads) match_kernel(MatchParams params, Claims<T> all_claims) {
  auto& shared = shared_memory<TileShared<T>>();
  const Place place(params);
  const Image<T> image(params, place.image);
  const Box<T> prior = place.exists ? image.priors[place.prior] : Box<T>{};
  const bool forcing = params.force != Force::kNone;
  T best = 0;
  int best_box = 0;
  for (int first = 0; first < image.box_count; first += kThreads) {
    const int size = min(kThreads, image.box_count - first), own = threadIdx.x;
    if (own < size) shared.boxes[own] = image.boxes[first + own];
    shared.best_iou[own] = 0;
    __syncthreads();
    for (int i = 0; i < size; ++i) {
      const T overlap = iou(prior, shared.boxes[i]);
      if (overlap == 0) continue;
      if (overlap > best) best = overlap, best_box = first + i;
      if (forcing && overlap >= image.min_iou) atomicMax(&shared.best_iou[i], reinterpret<Bits<T>>(overlap));
    }
    __syncthreads();
    if (shared.best_iou[own])
      atomicMax(&all_claims.of_image(params, place.image).best_iou[first + own], shared.best_iou[own]);
  }
  if (place.exists) image.matches[place.prior] = image.classify(best, best_box);
}

// Finds the priors that reach a box's best IoU. They are its matches (best), or the lowest is its choice (bipartite).
template <class T>
__global__ void __launch_bounds__(kThreads) force_kernel(MatchParams params, Claims<T> all_claims) {
  auto& shared = shared_memory<TileShared<T>>();
  const Place place(params);
  const Image<T> image(params, place.image);
  const Claims<T> claims = all_claims.of_image(params, place.image);
  const Box<T> prior = place.exists ? image.priors[place.prior] : Box<T>{};
  for (int first = 0; first < image.box_count; first += kThreads) {
    const int size = min(kThreads, image.box_count - first), own = threadIdx.x;
    if (own < size) shared.boxes[own] = image.boxes[first + own], shared.best_iou[own] = claims.best_iou[first + own];
    __syncthreads();
    for (int i = 0; i < size; ++i) {
      const T overlap = iou(prior, shared.boxes[i]);
      if (overlap == 0 || reinterpret<Bits<T>>(overlap) != shared.best_iou[i]) continue;
      if (params.force == Force::kBest) {
        image.matches[place.prior] = first + i;
      } else {
        atomicMax(&claims.best_prior[first + i], ~place.prior);
      }
    }
    __syncthreads();
  }
}

// All boxes claim their choices at once, and the strongest claim on each prior wins.
template <class T>
__device__ __forceinline__ void claim_choices(const Image<T>& image, const Claims<T>& claims) {
  const auto for_each_claim = [&](const auto& step) {
    for (int box = threadIdx.x; box < image.box_count; box += kSelectThreads) {
      if (claims.best_iou[box]) step(box, ~claims.best_prior[box]);
    }
    __syncthreads();
  };
  for_each_claim([&](int box, unsigned prior) { atomicMax(&claims.holder_iou[prior], claims.best_iou[box]); });
  for_each_claim([&](int box, unsigned prior) {
    if (claims.holder_iou[prior] == claims.best_iou[box]) atomicMax(&claims.holder[prior], ~box);
  });
  for_each_claim([&](int box, unsigned prior) {
    if (claims.holder[prior] != ~static_cast<unsigned>(box)) return;
    image.matches[prior] = box;
    claims.best_iou[box] = 0;
  });
}

// This thread's best prior for the box, ranked by IoU, of those that no stronger claim holds.
template <class T>
__device__ __forceinline__ Rank<T> best_free_prior(const Image<T>& image, const Claims<T>& claims, int prior_count,
                                                   int box) {
  const Box<T> truth = image.boxes[box];
  Rank<T> best = 0;
  for (int prior = threadIdx.x; prior < prior_count; prior += kSelectThreads) {
    const T overlap = iou(Box<T>(image.priors[prior]), truth);
    const auto bits = reinterpret<Bits<T>>(overlap);
    if (overlap == 0 || overlap < image.min_iou || pack_rank<T>(bits, prior) < best) continue;
    if (pack_rank<T>(bits, box) > pack_rank<T>(claims.holder_iou[prior], ~claims.holder[prior]))
      best = pack_rank<T>(bits, prior);
  }
  return best;
}

// A block for each image. The boxes that lost search again, strongest first, and may evict a weaker claim: the deferred
// acceptance of match_cpu.cpp. Most images have no such box, or a few.
template <class T>
__global__ void __launch_bounds__(kSelectThreads) bipartite_kernel(MatchParams params, Claims<T> all_claims) {
  BlockBest<Rank<T>> block_best(shared_memory<typename BlockBest<Rank<T>>::Shared>());
  const Image<T> image(params, blockIdx.x);
  const Claims<T> claims = all_claims.of_image(params, blockIdx.x);
  claim_choices(image, claims);
  while (true) {
    Rank<T> waiting = 0;
    for (int box = threadIdx.x; box < image.box_count; box += kSelectThreads) {
      if (claims.best_iou[box]) waiting = greater(waiting, pack_rank<T>(claims.best_iou[box], box));
    }
    waiting = block_best(waiting);
    if (!waiting) return;
    const unsigned box = index_of(waiting);
    const Rank<T> choice = block_best(best_free_prior(image, claims, params.prior_count, box));
    if (threadIdx.x == 0) {
      claims.best_iou[box] = 0;
      if (const unsigned prior = index_of(choice); choice) {
        if (claims.holder[prior]) claims.best_iou[~claims.holder[prior]] = claims.holder_iou[prior];
        claims.holder_iou[prior] = score_bits_of<T>(choice);
        claims.holder[prior] = ~box;
        image.matches[prior] = box;
      }
    }
    __syncthreads();
  }
}

template <class T>
Claims<T> cleared_claims(const MatchParams& params, Context& context) {
  const bool bipartite = params.force == Force::kBipartite;
  const int64_t boxes = params.images * params.max_boxes, priors = bipartite ? params.images * params.prior_count : 0;
  const int64_t bytes = (boxes + priors) * (sizeof(Bits<T>) + sizeof(unsigned));
  auto* ious = reinterpret_cast<Bits<T>*>(context.scratch<char>(bytes));
  auto* indices = reinterpret_cast<unsigned*>(ious + boxes + priors);
  fill_bytes(context, ious, 0, bytes);
  return {ious, ious + boxes, indices, indices + boxes};
}

template <class T>
void match_batch(const MatchParams& params, Context& context) {
  const bool forcing = params.force != Force::kNone && params.max_boxes > 0;
  const Claims<T> claims = forcing ? cleared_claims<T>(params, context) : Claims<T>{};
  const unsigned blocks = blocks_for(params.images * ceil_div(params.prior_count, kThreads), 1);
  launch(context, match_kernel<T>, blocks, kThreads, sizeof(TileShared<T>), params, claims);
  if (!forcing) return;
  launch(context, force_kernel<T>, blocks, kThreads, sizeof(TileShared<T>), params, claims);
  if (params.force != Force::kBipartite) return;
  launch(context, bipartite_kernel<T>, blocks_for(params.images, 1), kSelectThreads,
         sizeof(typename BlockBest<Rank<T>>::Shared), params, claims);
}

}  // namespace

void run(const MatchParams& params, Context& context) {
  dispatch_math(params.dtype, [&]<class T>(T) { match_batch<T>(params, context); });
}

}  // namespace fastdet::matching
