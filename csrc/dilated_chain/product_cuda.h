// The matrix product of the forward pass and of the weights' gradient. Its left operand is a tile of the input, 128
// rows by 16 deep a step. A block reads that once for three jobs, each 48 outputs of one head, and applies their
// BN-ReLUs on the way from registers to shared memory. A job has two warps, and a thread 8 × 12 sums.
//
// On a simulated GTX 1080, each 32-byte sector that a multiprocessor loads costs it about a cycle of arithmetic, so the
// tile's size decides: the forward pass reaches 55% of peak with this one, and 42% with 64 pixels of one head. Here 68%
// of the cycles issue an instruction, of which 81% are the product's multiply-adds.
#pragma once

#include "dilated_chain/tile_cuda.h"

namespace fastdet::dilated_chain {

inline constexpr int kJobs = 3, kJobThreads = 2 * kWarpSize, kProductThreads = kJobs * kJobThreads;
inline constexpr int kProductDepth = 16;
inline constexpr int kInputReaders = 128;  // the first threads of a block

// Quads of rows a thread. Doubles get half as many, and no padding, to fit the same registers and shared memory.
template <class M>
inline constexpr int kRowQuads = 8 / sizeof(M);
template <class M>
inline constexpr int kProductRows = 64 * kRowQuads<M>;
// Occupancy, in blocks for each SM. Only floats fit the 168 registers that two blocks leave a thread. Half precision
// comes here mainly on Turing, whose shared memory holds one block anyway.
template <class T>
inline constexpr int kProductBlocks = std::is_same_v<T, float> ? 2 : 1;

inline int jobs_of(const Stage& stage) { return stage.heads * ceil_div(stage.outputs, kColumns); }

// A lane's place among 8 rows by 4 quads. Lanes 1 apart share a row and lanes 2 apart a quad, which lets a 16-byte
// read of shared memory serve a half-warp at once.
__device__ __forceinline__ Slot lane_slot() {
  const int lane = threadIdx.x % kWarpSize;
  return {(lane >> 1 & 1) | (lane >> 2 & 6), (lane & 1) | (lane >> 1 & 2)};
}

// A thread's job in a grid whose y counts blocks of jobs. A spare one has no outputs.
struct Job {
  int index, thread;         // in the block, and among the job's threads
  int head, first, outputs;  // the last from `first` on

  __device__ __forceinline__ explicit Job(const Stage& stage) {
    const unsigned groups = ceil_div(stage.outputs, kColumns), before = blockIdx.y * kJobs;
    index = threadIdx.x / kJobThreads, thread = threadIdx.x % kJobThreads;
    const unsigned own = min(before + index, stage.heads * groups - 1);
    head = own / groups, first = (own - head * groups) * kColumns;
    outputs = own == before + index ? stage.outputs - first : 0;
  }
};

// One job's step. The spare quads put neighbouring lines in different banks.
template <class M, int NormChannels>
struct JobOperands {
  static constexpr int kSpare = kRowQuads<M> - 1;

  Quad<M> left[kProductDepth][kProductRows<M> / 4 + kSpare], right[kProductDepth][kQuads + kSpare];
  SharedNorm<M, NormChannels> norm;
};

template <class M>
struct Product {
  static constexpr int kOwn = kRowQuads<M>;

  Quad<M> sums[4 * kOwn][3] = {};
  const Slot slot{static_cast<int>(threadIdx.x / kWarpSize % 2 * 8 * kOwn) + lane_slot().row, lane_slot().quad};

  // Where the sums lie in the job's tile.
  __device__ __forceinline__ int row(int r) const { return 4 * (slot.row + r / 4 * 8) + r % 4; }
  __device__ __forceinline__ int column(int q) const { return 4 * (slot.quad + 4 * q); }

  // Five reads of shared memory feed 96 multiply-adds. Each is made as soon as its registers are free.
  template <class Operands>
  __device__ __forceinline__ void add(const Operands& operands) {
    Quad<M> a[kOwn], b[3];
    for_each<kOwn, 1>([&](int r, int) { a[r] = operands.left[0][slot.row + 8 * r]; });
    for_each<3, 1>([&](int q, int) { b[q] = operands.right[0][slot.quad + 4 * q]; });
#pragma unroll
    for (int d = 1; d <= kProductDepth; ++d) {
      for_each<kOwn, 3>([&](int r, int q) {
        for_each<4, 4>([&](int i, int j) { sums[4 * r + i][q][j] = fma(a[r][i], b[q][j], sums[4 * r + i][q][j]); });
        if (d < kProductDepth && r == kOwn - 1) b[q] = operands.right[d][slot.quad + 4 * q];
        if (d < kProductDepth && q == 2) a[r] = operands.left[d][slot.row + 8 * r];
      });
    }
  }
};

}  // namespace fastdet::dilated_chain
