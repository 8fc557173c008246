// Hard suppression of a few long lists, on the whole GPU.
// The lists are sorted and taken in strips. For each strip, the whole GPU tests its boxes against those kept so far and
// against each other, and then a block for each list settles them. Only a strip's pairs are ever stored, and a box that
// was suppressed is never tested against a later strip.
// In a simulated GTX 1080, 1,000 boxes spend a third of their time in each kernel, bound by latency. 5,000 spend 60% on
// the pairs, bound by instructions, and 25% on settling.
//
// An `Input` has `rows(list)` and `admits(box, score)`. An `Output` has `start(list)` and `keep(list, number, rank)`,
// which one thread calls, and `finish(list, count, shared_int)`, which a whole block calls.
#pragma once

#include "nms/block.h"
#include "nms/cores.h"

namespace fastdet::suppression::strips {

inline constexpr int kRun = 1024;  // boxes that one block sorts
inline constexpr int kMergeWays = 16;
inline constexpr int kMergeThreads = 128;
inline constexpr int kTile = 64;  // boxes on each side of one block's pairs; 1,000 boxes then make 136 blocks
inline constexpr int kMaxKeptTiles = 128;
inline constexpr int kChunk = 1024;  // boxes that are settled together
inline constexpr int kChunkWords = kChunk / kWarpSize;
inline constexpr int kMaxChunks = 4;  // in a strip

struct Shape {
  int lists, rows;
  int best;   // how many of each list's take part
  int strip;  // a multiple of kChunk
  bool has_labels;
};

// Each list's best boxes, in order.
template <class T, class S>
struct SortedLists {
  int size, chunks;   // of a list, and of a strip
  Rank<S>* ranks;     // [lists, size]: with no score bits for a box that is known not to be kept
  Box<T>* boxes;      // [lists, size]
  int64_t* labels;    // [lists, size], or null
  unsigned* written;  // [lists, chunks, size]: bit w of [c, i] says that box i has a word 32c + w in Strip::overlaps
  int* kept;          // [lists, size]: the places of the boxes kept so far
  int* kept_counts;   // [lists]

  __device__ __forceinline__ int64_t at(int list, int place) const { return int64_t{list} * size + place; }
  __device__ __forceinline__ unsigned& written_words(int list, int chunk, int place) const {
    return written[at(list * chunks + chunk, place)];
  }

  __device__ __forceinline__ void store(int list, int place, Rank<S> rank, const Rows<T, S>& rows) const {
    if (place >= size) return;
    ranks[at(list, place)] = rank;
    boxes[at(list, place)] = score_bits_of<S>(rank) ? rows.box(index_of(rank)) : Box<T>{};
    if (labels) labels[at(list, place)] = rows.label(index_of(rank));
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

// Writes sorted runs, or the lists themselves if `runs` is null. A box that is out from the start gets a rank with no
// score bits. That is still unique, and sorts last.
template <class T, class S, class Input, class Output>
__global__ void __launch_bounds__(kRun)
    sort_runs_kernel(Input input, Output output, int count, Rank<S>* runs, SortedLists<T, S> sorted) {
  auto& shared = shared_memory<SortShared<Rank<S>, kRun>>();
  const int list = blockIdx.y, first = blockIdx.x * kRun, i = first + threadIdx.x;
  const Rows<T, S> rows = input.rows(list);
  if (i == 0) sorted.kept_counts[list] = 0, output.start(list);
  Rank<S> rank = 0;
  if (i < count) {
    const S score = rows.score(i);
    rank = pack_rank<S>(input.admits(rows.box(i), score) ? ordered_bits(score) : 0, i);
  }
  shared.unsorted[threadIdx.x] = rank;
  __syncthreads();
  rank = sort_ranks(min(kRun, count - first), shared);
  if (i >= count) return;
  if (runs) {
    runs[int64_t{list} * count + i] = rank;
  } else {
    sorted.store(list, i, rank, rows);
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
    sorted.store(list, place, rank, input.rows(list));
  }
}

template <class T>
struct TileShared {
  Box<T> boxes[kTile];
  Core cores[kTile];
  int64_t labels[kTile];
};

// A thread for each box of the strip, and a tile of rivals in shared memory. The first blocks in x take their rivals
// from the strip, and the others from the kept list.
template <class T, class S>
__global__ void __launch_bounds__(kTile, 1)
    test_pairs_kernel(SortedLists<T, S> sorted, Strip strip, Reach<T> reach, T threshold) {
  auto& shared = shared_memory<TileShared<T>>();
  const int list = blockIdx.z, strip_tiles = gridDim.y, tile = blockIdx.x, row = blockIdx.y * kTile + threadIdx.x;
  if (tile < strip_tiles && blockIdx.x > blockIdx.y) return;
  const int place = strip.first + min(row, strip.size - 1);
  const Box<T> box = sorted.boxes[sorted.at(list, place)];
  const int64_t label = sorted.labels ? sorted.labels[sorted.at(list, place)] : 0;

  const auto stage = [&](int rival) {
    const Box<T> staged = sorted.boxes[sorted.at(list, rival)];
    if (sorted.labels) shared.labels[threadIdx.x] = sorted.labels[sorted.at(list, rival)];
    shared.boxes[threadIdx.x] = staged;
    shared.cores[threadIdx.x] = reach.core(staged);
    __syncthreads();
  };
  // Those bits of `among` whose rival, of the 32 from `first` on, would suppress this box.
  const auto suppressors = [&](int first, unsigned among) {
    unsigned bits = among & cores_meeting<kWarpSize>(reach.core(box), shared.cores + first);
    for (unsigned left = bits; left; left &= left - 1) {
      const int i = first + lowest_bit(left);
      const bool is_rival = !sorted.labels || shared.labels[i] == label;
      if (!(is_rival && iou(Box<T>(shared.boxes[i]), box) > threshold)) bits ^= left & -left;
    }
    return bits;
  };

  if (tile < strip_tiles) {
    stage(strip.first + min(tile * kTile + static_cast<int>(threadIdx.x), strip.size - 1));
    if (row >= strip.size) return;
    const int first_word = tile * (kTile / kWarpSize), own_word = row / kWarpSize;
    unsigned written = 0;
#pragma unroll 1
    for (int word = first_word; word <= min(own_word, first_word + kTile / kWarpSize - 1); ++word) {
      const unsigned among = word == own_word ? earlier_lanes() : kFullWarp;
      if (const unsigned bits = suppressors((word - first_word) * kWarpSize, among)) {
        strip.words_of(list, row)[word * strip.size] = bits;
        written |= 1u << word % kChunkWords;
      }
    }
    if (written) atomicOr(&sorted.written_words(list, first_word / kChunkWords, place), written);
    return;
  }
  const int kept = sorted.kept_counts[list];
  bool out = row >= strip.size;
  for (int first = (tile - strip_tiles) * kTile; first < kept; first += (gridDim.x - strip_tiles) * kTile) {
    stage(sorted.kept[sorted.at(list, min(first + static_cast<int>(threadIdx.x), kept - 1))]);
#pragma unroll 1
    for (int i = 0; i < kTile && !out; i += kWarpSize) out = suppressors(i, kFullWarp);
    if (!__syncthreads_or(!out)) break;
  }
  if (out && row < strip.size) sorted.ranks[sorted.at(list, place)] = 0;
}

struct SettleShared {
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

// A block for each list, which takes the strip a chunk at a time, with each box's rivals in its thread's registers.
template <class T, class S, class Output>
__global__ void __launch_bounds__(kChunk) settle_strip_kernel(SortedLists<T, S> sorted, Strip strip, Output output) {
  auto& shared = shared_memory<SettleShared>();
  const int list = blockIdx.x;
  int kept = sorted.kept_counts[list];
  for (int chunk = 0; chunk * kChunk < strip.size; ++chunk) {
    const int row = chunk * kChunk + threadIdx.x, place = strip.first + min(row, strip.size - 1);
    const Rank<S> rank = sorted.ranks[sorted.at(list, place)];
    unsigned written = sorted.written_words(list, 0, place);
    bool alive = row < strip.size && score_bits_of<S>(rank);
    const unsigned* words = strip.words_of(list, place - strip.first);
    for (int earlier = 0; earlier < chunk; ++earlier, words += kChunkWords * strip.size) {
      const unsigned next = sorted.written_words(list, earlier + 1, place);
      if (alive && written) alive = !load_words(words, strip.size, written).meets(shared.kept[earlier]);
      written = next;
    }
    if (!alive) written = 0;
    const unsigned own = 1u << warp_index(), rivals = written & own ? words[warp_index() * strip.size] : 0;
    const Verdict verdict = settle_block(alive, rivals, load_words(words, strip.size, written & ~own), shared.rounds);
    if (lane_index() == 0) shared.kept[chunk].words[warp_index()] = verdict.warp_bits;
    if (verdict.is_kept()) {
      sorted.kept[sorted.at(list, kept + verdict.before)] = place;
      output.keep(list, kept + verdict.before, rank);
    }
    kept += verdict.total;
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
  launch(context, sort_runs_kernel<T, S, Input, Output>, dim3(blocks_for(shape.rows, kRun), shape.lists), kRun,
         sizeof(SortShared<Rank<S>, kRun>), input, output, shape.rows, runs, sorted);
  for (int run = kRun; runs; run *= kMergeWays) {
    Rank<S>* merged = runs_of(run * kMergeWays);
    launch(context, merge_runs_kernel<T, S, Input>, dim3(blocks_for(shape.rows, kMergeThreads), shape.lists),
           kMergeThreads, 0, input, runs, shape.rows, run, merged, sorted);
    runs = merged;
  }
  return sorted;
}

// Returns where on the device the number that each list kept will be.
template <class T, class S, class Input, class Output>
const int* suppress(const Input& input, const Output& output, const Shape& shape, const Rule<T, S>& rule,
                    Context& context) {
  const SortedLists<T, S> sorted = sort<T, S>(input, output, shape, context);
  const int64_t longest = std::min(shape.best, shape.strip);
  Strip strip{.overlaps = context.scratch<unsigned>(shape.lists * ceil_div(longest, kWarpSize) * longest)};
  for (strip.first = 0; strip.first < shape.best; strip.first += shape.strip) {
    strip.size = std::min(shape.strip, shape.best - strip.first);
    const unsigned tiles = ceil_div(strip.size, kTile), kept_tiles = std::min(strip.first / kTile, kMaxKeptTiles);
    launch(context, test_pairs_kernel<T, S>, dim3(tiles + kept_tiles, tiles, shape.lists), kTile, sizeof(TileShared<T>),
           sorted, strip, Reach<T>(rule), rule.iou_threshold);
    launch(context, settle_strip_kernel<T, S, Output>, shape.lists, kChunk, sizeof(SettleShared), sorted, strip,
           output);
  }
  return sorted.kept_counts;
}

}  // namespace fastdet::suppression::strips
