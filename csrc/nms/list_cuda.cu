// One list of boxes on a GPU.
// Hard suppression sorts the list and takes it in strips of 4,096. For each strip, the whole GPU tests its boxes
// against those kept so far and against each other, and then one block reads the answers off in order. Only a strip's
// pairs are ever stored, in 2 MB, and a box that was suppressed is never tested against a later strip.
#include <algorithm>

#include "nms/block.h"

namespace fastdet::suppression {
namespace {

constexpr int kMergeWays = 16;
constexpr int kMergeThreads = 128;
constexpr int kStrip = 4096;
constexpr int kTile = 128;  // boxes on each side of one block's pairs
constexpr int kMaxKeptTiles = 64;
constexpr int kSettleThreads = 1024;
constexpr int kSettleWarps = kSettleThreads / kWarpSize;

template <class T, class S>
struct List {
  const Box<T>* boxes;
  const S* scores;
  const int64_t* labels;
  int count;
  int64_t* keep;
  int* kept;  // how many so far

  __device__ int64_t label(int64_t index) const { return labels ? labels[index] : 0; }
};

struct Strip {
  int first, size;
  int* order;          // [count]: the index of the box at each place of the sorted list
  bool* out;           // [count]: whether that box is already known not to be kept
  unsigned* overlaps;  // [size / 32, size]: bit b of [w, i] says that the strip's box 32w + b would suppress its box i
};

// A box that is out from the start gets a rank with no score bits. That is still unique, and sorts last.
template <class S>
__device__ void store_sorted(Rank<S> rank, int place, Rank<S>* ranks, Strip strip) {
  ranks[place] = rank;
  strip.order[place] = index_of(rank);
  strip.out[place] = score_bits_of<S>(rank) == 0;
}

template <class T, class S>
__global__ void __launch_bounds__(kSelectThreads)
    sort_runs_kernel(List<T, S> list, Rule<T, S> rule, Rank<S>* ranks, Strip strip) {
  auto& shared = shared_memory<SortShared<Rank<S>>>();
  const int first = blockIdx.x * kSelectThreads, i = first + threadIdx.x;
  if (i == 0) *list.kept = 0;
  if (i < list.count) {
    const S score = list.scores[i];
    shared.unsorted[threadIdx.x] = pack_rank<S>(rule.admits(list.boxes[i], score) ? ordered_bits(score) : 0, i);
  }
  __syncthreads();
  const Rank<S> rank = sort_ranks(min(kSelectThreads, list.count - first), shared);
  if (i < list.count) store_sorted<S>(rank, i, ranks, strip);
}

// Merges 16 sorted runs at a time: a rank's place is how many of each run beat it. The searches advance together, so
// that their loads overlap.
template <class S>
__global__ void __launch_bounds__(kMergeThreads)
    merge_runs_kernel(const Rank<S>* __restrict__ runs, int count, int run, Rank<S>* __restrict__ ranks, Strip strip) {
  const int i = blockIdx.x * kMergeThreads + threadIdx.x;
  if (i >= count) return;
  const Rank<S> rank = runs[i];
  const int first = i / (run * kMergeWays) * (run * kMergeWays);
  int better[kMergeWays] = {};
  for (int step = run; step > 0; step /= 2) {
#pragma unroll
    for (int way = 0; way < kMergeWays; ++way) {
      const int probe = first + way * run + better[way] + step - 1;
      if (better[way] < run && probe < count && runs[probe] > rank) better[way] += step;
    }
  }
  int place = first;
#pragma unroll
  for (int way = 0; way < kMergeWays; ++way) place += better[way];
  store_sorted<S>(rank, place, ranks, strip);
}

template <class T>
struct TileShared {
  Box<T> boxes[kTile];
  int64_t labels[kTile];
};

// A thread for each box of the strip, and a tile of rivals in shared memory. The first blocks in x take their rivals
// from the strip, and the others from the kept list. Bound by arithmetic.
template <class T, class S>
__global__ void __launch_bounds__(kTile) test_pairs_kernel(List<T, S> list, T threshold, Strip strip) {
  auto& shared = shared_memory<TileShared<T>>();
  const int strip_tiles = gridDim.y, tile = blockIdx.x, row = blockIdx.y * kTile + threadIdx.x;
  if (tile < strip_tiles && blockIdx.x > blockIdx.y) return;
  const int index = strip.order[strip.first + min(row, strip.size - 1)];
  const Contender<T> contender(list.boxes[index], threshold);
  const int64_t label = list.label(index);

  const auto stage = [&](int64_t rival) {
    shared.boxes[threadIdx.x] = list.boxes[rival];
    shared.labels[threadIdx.x] = list.label(rival);
    __syncthreads();
  };
  const auto suppressors = [&](int first) {
    const unsigned bits = contender.suppressors(shared.boxes + first);
    return list.labels ? bits_where(bits, [&](int i) { return shared.labels[first + i] == label; }) : bits;
  };

  if (tile < strip_tiles) {
    stage(strip.order[strip.first + min(tile * kTile + static_cast<int>(threadIdx.x), strip.size - 1)]);
    for (int first = 0; first < kTile && tile * kTile + first <= row && row < strip.size; first += kWarpSize) {
      strip.overlaps[(tile * kTile + first) / kWarpSize * strip.size + row] = suppressors(first);
    }
    return;
  }
  const int kept = *list.kept;
  bool out = row >= strip.size;
  for (int first = (tile - strip_tiles) * kTile; first < kept; first += (gridDim.x - strip_tiles) * kTile) {
    stage(list.keep[min(first + static_cast<int>(threadIdx.x), kept - 1)]);
    for (int rival = 0; rival < kTile && !out; rival += kWarpSize) out = suppressors(rival);
    if (__syncthreads_and(out)) break;
  }
  if (out && row < strip.size) strip.out[strip.first + row] = true;
}

struct SettleShared {
  unsigned kept_bits[kStrip / kWarpSize];
};

// One block takes the strip 1,024 boxes at a time. Its warps settle their 32 boxes in turn, with a barrier between
// turns, and with every word that they will need already in registers. Bound by latency.
__global__ void __launch_bounds__(kSettleThreads) settle_strip_kernel(Strip strip, int64_t* keep, int* kept_count) {
  auto& shared = shared_memory<SettleShared>();
  int kept = *kept_count;
  for (int first = 0; first < strip.size; first += kSettleThreads) {
    const int row = first + threadIdx.x, first_word = first / kWarpSize;
    const bool exists = row < strip.size;
    const int index = exists ? strip.order[strip.first + row] : 0;
    unsigned beaten = !exists || strip.out[strip.first + row], words[kSettleWarps];
    if (!beaten) {
#pragma unroll 8
      for (int word = 0; word < first_word; ++word)
        beaten |= strip.overlaps[word * strip.size + row] & shared.kept_bits[word];
    }
#pragma unroll
    for (int turn = 0; turn < kSettleWarps; ++turn) {
      words[turn] = !beaten && turn <= warp_index() ? strip.overlaps[(first_word + turn) * strip.size + row] : 0;
    }
#pragma unroll
    for (int turn = 0; turn < kSettleWarps; ++turn) {
      if (first + turn * kWarpSize >= strip.size) continue;  // a `break` would stop the loop being unrolled
      if (turn == warp_index()) {
        const unsigned bits = settle_warp(!beaten, words[turn] & earlier_lanes());
        if (lane_index() == 0) shared.kept_bits[first_word + turn] = bits;
        if (bits >> lane_index() & 1) keep[kept + __popc(bits & earlier_lanes())] = index;
      }
      __syncthreads();
      const unsigned bits = shared.kept_bits[first_word + turn];
      beaten |= words[turn] & bits;
      kept += __popc(bits);
    }
  }
  if (threadIdx.x == 0) *kept_count = kept;
}

template <class T, class S>
void suppress_hard(const List<T, S>& list, const Rule<T, S>& rule, Context& context) {
  const int count = list.count, longest = std::min(count, kStrip);
  Strip strip{.order = context.scratch<int>(count),
              .out = context.scratch<bool>(count),
              .overlaps = context.scratch<unsigned>(ceil_div(longest, kWarpSize) * longest)};
  Rank<S>*ranks = context.scratch<Rank<S>>(2 * int64_t{count}), *spare = ranks + count;
  launch(context, sort_runs_kernel<T, S>, blocks_for(count, kSelectThreads), kSelectThreads,
         sizeof(SortShared<Rank<S>>), list, rule, ranks, strip);
  for (int run = kSelectThreads; run < count; run *= kMergeWays) {
    launch(context, merge_runs_kernel<S>, blocks_for(count, kMergeThreads), kMergeThreads, 0, ranks, count, run, spare,
           strip);
    std::swap(ranks, spare);
  }
  for (strip.first = 0; strip.first < count; strip.first += kStrip) {
    strip.size = std::min(kStrip, count - strip.first);
    const unsigned tiles = ceil_div(strip.size, kTile), kept_tiles = std::min(strip.first / kTile, kMaxKeptTiles);
    launch(context, test_pairs_kernel<T, S>, dim3(tiles + kept_tiles, tiles), kTile, sizeof(TileShared<T>), list,
           rule.iou_threshold, strip);
    launch(context, settle_strip_kernel, 1, kSettleThreads, sizeof(SettleShared), strip, list.keep, list.kept);
  }
}

template <class T, class S>
__global__ void __launch_bounds__(kSelectThreads)
    soft_list_kernel(List<T, S> list, Rule<T, S> rule, int limit, Rank<S>* ranks, S* kept_scores) {
  for (int i = threadIdx.x; i < list.count; i += kSelectThreads) {
    ranks[i] = rule.admits(list.boxes[i], list.scores[i]) ? make_rank(list.scores[i], i) : 0;
  }
  const auto emit = [&](int number, Rank<S> rank) {
    list.keep[number] = index_of(rank);
    kept_scores[number] = score_of<S>(rank);
  };
  const int kept = suppress_softly(
      ranks, list.count, limit, rule, [&](int i) { return list.boxes[i]; }, [&](int i) { return list.label(i); }, emit,
      shared_memory<typename BlockBest<Rank<S>>::Shared>());
  if (threadIdx.x == 0) *list.kept = kept;
}

}  // namespace

int64_t run(const ListParams& params, Context& context) {
  int* kept = context.scratch<int>(1);
  dispatch_rule(params.settings, [&]<class T, class S>(const Rule<T, S>& rule) {
    const List<T, S> list{static_cast<const Box<T>*>(params.boxes),
                          static_cast<const S*>(params.scores),
                          params.labels,
                          params.count,
                          params.keep,
                          kept};
    if (rule.method == Method::kHard) return suppress_hard(list, rule, context);
    launch(context, soft_list_kernel<T, S>, 1, kSelectThreads, sizeof(typename BlockBest<Rank<S>>::Shared), list, rule,
           params.limit, context.scratch<Rank<S>>(params.count), static_cast<S*>(params.kept_scores));
  });
  return read_back(context, kept);
}

}  // namespace fastdet::suppression
