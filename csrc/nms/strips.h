// Hard NMS of a few long lists, on the whole GPU. A strip is a few thousand consecutive boxes of a sorted list. The
// first two phases run once, and the last two once for each strip:
//
// 1. `sort_runs_kernel` sorts runs of 1,024 boxes. For each box, 16 lanes count the boxes that outrank it.
// 2. `merge_runs_kernel` merges the runs. A thread places one box by binary searches.
// 3. `test_pairs_kernel` tests the strip against itself and against the boxes kept so far. A block owns 64 of its
//    boxes.
// 4. `resolve_strip_kernel` finds the strip's kept boxes (block.h). A block owns a list, and a thread one box at a
//    time.
//
// Only one strip's overlap masks are ever stored, and a suppressed box is never tested against a later strip. Ranks are
// unique, each mask has one writer, and the only atomic is an OR, so the result is deterministic. docs/design/nms.md
// has a diagram.
//
// An `Input` has `rows(list)` and `admits(box, score)`. An `Output` has `start(list)` and `keep(list, number, rank)`,
// which one thread calls, and `finish(list, count, shared_int)`, which a whole block calls.
#pragma once

#include "nms/block.h"
#include "nms/overlap_filter.h"

namespace fastdet::suppression::strips {

inline constexpr int kRun = 1024;  // boxes that are sorted by counting
inline constexpr int kSortThreads = 256;
inline constexpr int kSortLanes = 16;  // that count for one box
inline constexpr int kSortBoxes = kSortThreads / kSortLanes;
inline constexpr int kMergeWays = 16;
inline constexpr int kMergeThreads = 128;
inline constexpr int kTile = 64;  // boxes on each side of one block's pairs; 1,000 boxes then make 136 blocks
inline constexpr int kTileWords = kTile / kWarpSize;
inline constexpr int kMaxKeptTiles = 128;
inline constexpr int kChunk = 1024;  // boxes that are resolved together
inline constexpr int kChunkWords = kChunk / kWarpSize;
inline constexpr int kMaxChunks = 4;  // in a strip

struct Shape {
  int lists, rows;
  int best;   // how many of each list's best boxes take part
  int strip;  // a multiple of kChunk
  bool has_labels;
};

// Each list's best boxes, in order.
template <class T, class S>
struct SortedLists {
  int size, chunks;   // of a list, and of a strip
  Rank<S>* ranks;     // [lists, size]: 0 for a box that is known not to be kept
  Box<T>* boxes;      // [lists, size]
  int64_t* labels;    // [lists, size], or null
  unsigned* written;  // [lists, chunks, size]: bit w of [c, i] says that box i has a word 32c + w in Strip::overlaps
  int* kept;          // [lists, size]: the places of the boxes kept so far
  int* kept_counts;   // [lists]

  __device__ __forceinline__ int64_t at(int list, int place) const { return int64_t{list} * size + place; }
  __device__ __forceinline__ unsigned& written_words(int list, int chunk, int place) const {
    return written[at(list * chunks + chunk, place)];
  }

  __device__ __forceinline__ void store(int list, int place, Rank<S> rank, const Box<T>& box, int64_t label) const {
    if (place >= size) return;
    const bool takes_part = score_bits_of<S>(rank) && is_finite(box);
    ranks[at(list, place)] = takes_part ? rank : 0;
    boxes[at(list, place)] = takes_part ? box : Box<T>{};
    if (labels) labels[at(list, place)] = label;
    for (int chunk = 0; chunk < chunks; ++chunk) written_words(list, chunk, place) = 0;
  }
};

struct Strip {
  int first, size;
  // [lists, size / 32, size]: bit b of [w, i] says that the strip's box 32w + b would suppress its box i. Most words
  // are 0, and those are neither written nor read.
  unsigned* overlaps;

  __device__ __forceinline__ unsigned* words_of(int list, int row) const {
    return overlaps + int64_t{list} * (ceil_div(size, kWarpSize) * size) + row;
  }
};

// Writes sorted runs, or the lists themselves if `runs` is null. A box's place in its run is the number of ranks that
// beat it, so a run spreads over many blocks that never wait for each other. A box that is not admitted gets a rank
// with no score bits. That is still unique, and sorts last. Where the whole list takes part, a box that is not finite
// may keep its place, which saves every block from reading every box.
template <class T, class S, class Input, class Output>
__global__ void __launch_bounds__(kSortThreads)
    sort_runs_kernel(Input input, Output output, int count, Rank<S>* runs, SortedLists<T, S> sorted) {
  auto& ranks = shared_memory<Pack<Rank<S>, kRun>>();
  const int list = blockIdx.y, first = blockIdx.x * kSortBoxes / kRun * kRun, size = min(kRun, count - first);
  const int row = min(static_cast<int>(blockIdx.x * kSortBoxes + threadIdx.x / kSortLanes), count - 1);
  const Rows<T, S> rows = input.rows(list);
  if (blockIdx.x == 0 && threadIdx.x == 0) sorted.kept_counts[list] = 0, output.start(list);
  const Box<T> box = rows.box(row);
  const int64_t label = rows.label(row);
  S scores[kRun / kSortThreads];
  Box<T> boxes[kRun / kSortThreads] = {};
#pragma unroll
  for (int k = 0; k < kRun / kSortThreads; ++k) {
    const int other = min(first + k * kSortThreads + static_cast<int>(threadIdx.x), count - 1);
    scores[k] = rows.score(other);
    if (sorted.size < count) boxes[k] = rows.box(other);
  }
#pragma unroll
  for (int k = 0; k < kRun / kSortThreads; ++k) {
    const int i = k * kSortThreads + threadIdx.x;
    ranks[i] = i < size ? pack_rank<S>(input.admits(boxes[k], scores[k]) ? ordered_bits(scores[k]) : 0, first + i) : 0;
  }
  __syncthreads();
  const Rank<S> rank = ranks[row - first];
  const int place = count_better<kSortLanes>(ranks.values, size, rank);
  if (threadIdx.x % kSortLanes != 0 || static_cast<int>(blockIdx.x * kSortBoxes + threadIdx.x / kSortLanes) >= count)
    return;
  if (runs) {
    runs[int64_t{list} * count + first + place] = rank;
  } else {
    sorted.store(list, place, rank, box, label);
  }
}

// Merges 16 runs at a time into `merged`, or into the lists if that is null: a rank's place is how many of each run
// beat it. The searches advance together, so that their loads overlap.
template <class T, class S, class Input>
__global__ void __launch_bounds__(kMergeThreads)
    merge_runs_kernel(Input input, const Rank<S>* __restrict__ runs, int count, int run, Rank<S>* __restrict__ merged,
                      SortedLists<T, S> sorted) {
  const int list = blockIdx.y, i = blockIdx.x * kMergeThreads + threadIdx.x;
  if (i >= count) return;
  runs += int64_t{list} * count;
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
  if (merged) {
    merged[int64_t{list} * count + place] = rank;
  } else {
    const Rows<T, S> rows = input.rows(list);
    sorted.store(list, place, rank, rows.box(index_of(rank)), rows.label(index_of(rank)));
  }
}

template <class T>
struct TileShared {
  Box<T> boxes[kTile];
  ShrunkBox shrunk_boxes[kTile];
  int64_t labels[kTile];
};

// A thread tests one box of the strip against 32 of a tile of better boxes in shared memory. The first blocks in x take
// those from the strip, and the others from the kept list.
template <class T, class S>
__global__ void __launch_bounds__(kTile* kTileWords, 1)
    test_pairs_kernel(SortedLists<T, S> sorted, Strip strip, OverlapFilter<T> filter, T threshold) {
  auto& shared = shared_memory<TileShared<T>>();
  const int list = blockIdx.z, strip_tiles = gridDim.y, tile = blockIdx.x, own = threadIdx.x % kTile;
  const int row = blockIdx.y * kTile + own, part = threadIdx.x / kTile;
  if (tile < strip_tiles && blockIdx.x > blockIdx.y) return;
  const int place = strip.first + min(row, strip.size - 1);
  const Box<T> box = sorted.boxes[sorted.at(list, place)];
  const int64_t label = sorted.labels ? sorted.labels[sorted.at(list, place)] : 0;

  const auto stage = [&](int other) {
    if (part == 0) {
      const Box<T> staged = sorted.boxes[sorted.at(list, other)];
      if (sorted.labels) shared.labels[own] = sorted.labels[sorted.at(list, other)];
      shared.boxes[own] = staged;
      shared.shrunk_boxes[own] = filter.shrink(staged);
    }
    __syncthreads();
  };
  // Those bits of `among` whose box, of this thread's 32, would suppress its own.
  const auto suppressors = [&](unsigned among) {
    const int first = part * kWarpSize;
    unsigned bits = among & intersection_mask<kWarpSize>(filter.shrink(box), shared.shrunk_boxes + first);
    for (unsigned left = bits; left; left &= left - 1) {
      const int i = first + lowest_bit(left);
      const bool same_class = !sorted.labels || shared.labels[i] == label;
      if (!(same_class && iou(Box<T>(shared.boxes[i]), box) > threshold)) bits ^= left & -left;
    }
    return bits;
  };

  if (tile < strip_tiles) {
    stage(strip.first + min(tile * kTile + own, strip.size - 1));
    const int word = tile * kTileWords + part, own_word = row / kWarpSize;
    if (row >= strip.size || word > own_word) return;
    if (const unsigned bits = suppressors(word == own_word ? earlier_lanes() : kFullWarp)) {
      strip.words_of(list, row)[word * strip.size] = bits;
      atomicOr(&sorted.written_words(list, word / kChunkWords, place), 1u << word % kChunkWords);
    }
    return;
  }
  const int kept = sorted.kept_counts[list];
  bool out = row >= strip.size;
  for (int first = (tile - strip_tiles) * kTile; first < kept; first += (gridDim.x - strip_tiles) * kTile) {
    stage(sorted.kept[sorted.at(list, min(first + own, kept - 1))]);
    if (!out) out = suppressors(kFullWarp);
    if (!__syncthreads_or(!out)) break;
  }
  if (out && row < strip.size) sorted.ranks[sorted.at(list, place)] = 0;
}

struct ResolveShared {
  BlockBits<kChunkWords> kept[kMaxChunks], rounds[2];
  int for_output;
};

// Those of a box's 32 words in one chunk that `written` names, and zeros for the others.
__device__ __forceinline__ BlockBits<kChunkWords> load_words(const unsigned* words, int stride, unsigned written) {
  BlockBits<kChunkWords> bits;
#pragma unroll
  for (int word = 0; word < kChunkWords; ++word) bits.words[word] = written >> word & 1 ? words[word * stride] : 0;
  return bits;
}

// A block for each list, which takes the strip a chunk at a time, with each box's overlap masks in its thread's
// registers.
template <class T, class S, class Output>
__global__ void __launch_bounds__(kChunk) resolve_strip_kernel(SortedLists<T, S> sorted, Strip strip, Output output) {
  auto& shared = shared_memory<ResolveShared>();
  const int list = blockIdx.x;
  int kept = sorted.kept_counts[list];
  for (int chunk = 0; chunk * kChunk < strip.size; ++chunk) {
    const int row = chunk * kChunk + threadIdx.x, place = strip.first + min(row, strip.size - 1);
    const Rank<S> rank = sorted.ranks[sorted.at(list, place)];
    unsigned written = sorted.written_words(list, 0, place);
    bool alive = row < strip.size && rank;
    const unsigned* words = strip.words_of(list, place - strip.first);
    for (int earlier = 0; earlier < chunk; ++earlier, words += kChunkWords * strip.size) {
      const unsigned next = sorted.written_words(list, earlier + 1, place);
      if (alive && written) alive = !load_words(words, strip.size, written).intersects(shared.kept[earlier]);
      written = next;
    }
    if (!alive) written = 0;
    const unsigned own = 1u << warp_index(), overlap_mask = written & own ? words[warp_index() * strip.size] : 0;
    const KeepMask keep_mask =
        resolve_block(alive, overlap_mask, load_words(words, strip.size, written & ~own), shared.rounds);
    if (lane_index() == 0) shared.kept[chunk].words[warp_index()] = keep_mask.warp_bits;
    if (keep_mask.is_kept()) {
      sorted.kept[sorted.at(list, kept + keep_mask.before)] = place;
      output.keep(list, kept + keep_mask.before, rank);
    }
    kept += keep_mask.total;
    __syncthreads();
  }
  if (threadIdx.x == 0) sorted.kept_counts[list] = kept;
  if (strip.first + strip.size == sorted.size) output.finish(list, kept, shared.for_output);
}

template <class T, class S, class Input, class Output>
SortedLists<T, S> sort(const Input& input, const Output& output, const Shape& shape, Context& context) {
  const int64_t places = int64_t{shape.lists} * shape.best, rows = int64_t{shape.lists} * shape.rows;
  const int chunks = ceil_div(std::min(shape.best, shape.strip), kChunk);
  const SortedLists<T, S> sorted{.size = shape.best,
                                 .chunks = chunks,
                                 .ranks = context.scratch<Rank<S>>(places),
                                 .boxes = context.scratch<Box<T>>(places),
                                 .labels = shape.has_labels ? context.scratch<int64_t>(places) : nullptr,
                                 .written = context.scratch<unsigned>(places * chunks),
                                 .kept = context.scratch<int>(places),
                                 .kept_counts = context.scratch<int>(shape.lists)};
  const auto runs_of = [&](int run) { return run < shape.rows ? context.scratch<Rank<S>>(rows) : nullptr; };
  Rank<S>* runs = runs_of(kRun);
  launch(context, sort_runs_kernel<T, S, Input, Output>, dim3(blocks_for(shape.rows, kSortBoxes), shape.lists),
         kSortThreads, kRun * sizeof(Rank<S>), input, output, shape.rows, runs, sorted);
  for (int run = kRun; runs; run *= kMergeWays) {
    Rank<S>* merged = runs_of(run * kMergeWays);
    launch(context, merge_runs_kernel<T, S, Input>, dim3(blocks_for(shape.rows, kMergeThreads), shape.lists),
           kMergeThreads, 0, input, runs, shape.rows, run, merged, sorted);
    runs = merged;
  }
  return sorted;
}

// Resolves each strip, after `test_pairs(strip)` has launched what finds its overlaps.
template <class T, class S, class Output, class TestPairs>
void for_each_strip(const SortedLists<T, S>& sorted, const Output& output, const Shape& shape, Context& context,
                    const TestPairs& test_pairs) {
  const int64_t longest = std::min(shape.best, shape.strip);
  Strip strip{.overlaps = context.scratch<unsigned>(shape.lists * ceil_div(longest, kWarpSize) * longest)};
  for (strip.first = 0; strip.first < shape.best; strip.first += shape.strip) {
    strip.size = std::min(shape.strip, shape.best - strip.first);
    test_pairs(strip);
    launch(context, resolve_strip_kernel<T, S, Output>, shape.lists, kChunk, sizeof(ResolveShared), sorted, strip,
           output);
  }
}

// Returns where on the device the number that each list kept will be.
template <class T, class S, class Input, class Output>
const int* suppress(const Input& input, const Output& output, const Shape& shape, const Rule<T, S>& rule,
                    Context& context) {
  const SortedLists<T, S> sorted = sort<T, S>(input, output, shape, context);
  for_each_strip(sorted, output, shape, context, [&](const Strip& strip) {
    const unsigned tiles = ceil_div(strip.size, kTile), kept_tiles = std::min(strip.first / kTile, kMaxKeptTiles);
    launch(context, test_pairs_kernel<T, S>, dim3(tiles + kept_tiles, tiles, shape.lists), kTile * kTileWords,
           sizeof(TileShared<T>), sorted, strip, OverlapFilter<T>(rule), rule.iou_threshold);
  });
  return sorted.kept_counts;
}

}  // namespace fastdet::suppression::strips
