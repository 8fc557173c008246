// The matrix product of the forward pass and of the weights' gradient: 64 rows by 48 columns a block, 32 deep a step.
// Both have few tiles and much depth, so the four warps split each step's depth and add their sums at the end. That
// gives each thread 8 × 12 sums, with 5 reads of shared memory for 96 multiply-adds, in a tile small enough for one
// image to fill a card.
#pragma once

#include "dilated_chain/tile_cuda.h"

namespace fastdet::dilated_chain {

inline constexpr int kProductRows = 64, kProductDepth = 32, kProductThreads = 128;
inline constexpr int kProductBlocks = 2;  // on a multiprocessor

template <class M>
class Product {
  // Doubles split the rows two ways and the depth two ways, to fit the registers, and have room for one buffer.
  static constexpr int kOwn = 8 / sizeof(M), kSlices = 2 * kOwn, kSliceDepth = kProductDepth / kSlices;
  static constexpr int kBuffers = kOwn;

 public:
  // The spare quads put neighbouring lines in different banks.
  struct Operands {
    Quad<M> left[kProductDepth][kProductRows / 4 + 1], right[kProductDepth][kQuads + 1];
  };

  union Shared {
    Operands operands[kBuffers];
    Quad<M> slices[kSlices][4][kProductRows + 1];
  };

  __device__ __forceinline__ explicit Product(Shared& shared)
      : shared_(shared),
        slice_(threadIdx.x / kWarpSize % kSlices),
        slot_{static_cast<int>(threadIdx.x / kWarpSize / kSlices * 8) + lane_slot().row, lane_slot().quad} {}

  // `fetch()` starts the next step's loads into registers, and `keep(operands)` stores them in shared memory. Between
  // the two, the present step is multiplied from the other buffer.
  template <class Fetch, class Keep>
  __device__ __forceinline__ void add(int steps, Fetch fetch, Keep keep) {
    fetch();
    keep(shared_.operands[0]);
    for (int buffer = 0; steps > 0; buffer ^= kBuffers - 1) {
      __syncthreads();
      if (--steps > 0) fetch();
      multiply(shared_.operands[buffer]);
      if (kBuffers == 1) __syncthreads();
      keep(shared_.operands[buffer ^ (kBuffers - 1)]);  // needless after the last step, but a branch would cost more
    }
  }

  // Calls `emit(row, column, quad)` for each quad of the result. Neighbouring lanes get neighbouring rows or quads.
  template <bool AlongRows, class Emit>
  __device__ __forceinline__ void finish(Emit emit) {
#pragma unroll
    for (int q = 0; q < 3; ++q) {
      __syncthreads();
      for_each<kOwn, 4>(
          [&](int r, int i) { shared_.slices[slice_][slot_.quad][4 * (slot_.row + 8 * r) + i] = sums_[4 * r + i][q]; });
      __syncthreads();
#pragma unroll
      for (int first = 0; first < 4 * kProductRows; first += kProductThreads) {
        const unsigned index = first + threadIdx.x;
        const int row = AlongRows ? index % kProductRows : index / 4;
        const int quad = AlongRows ? index / kProductRows : index % 4;
        Quad<M> total{};
        for_each<kSlices, 1>([&](int slice, int) {
          const Quad<M> part = shared_.slices[slice][quad][row];
          for_each<4, 1>([&](int i, int) { total[i] += part[i]; });
        });
        emit(row, 16 * q + 4 * quad, total);
      }
    }
  }

 private:
  __device__ __forceinline__ void multiply(const Operands& operands) {
    const Quad<M>* left = &operands.left[slice_ * kSliceDepth][slot_.row];
    const Quad<M>* right = &operands.right[slice_ * kSliceDepth][slot_.quad];
    Quad<M> a[2][kOwn], b[2][3];
    const auto read = [&](int d) {
      for_each<kOwn, 1>([&](int r, int) { a[d % 2][r] = left[d * (kProductRows / 4 + 1) + 8 * r]; });
      for_each<3, 1>([&](int q, int) { b[d % 2][q] = right[d * (kQuads + 1) + 4 * q]; });
    };
    read(0);
#pragma unroll
    for (int d = 0; d < kSliceDepth; ++d) {
      if (d + 1 < kSliceDepth) read(d + 1);
      for_each<kQuads, 4 * kOwn>([&](int c, int r) {
        M& sum = sums_[r][c / 4][c % 4];
        sum = fma(a[d % 2][r / 4][r % 4], b[d % 2][c / 4][c % 4], sum);
      });
    }
  }

  Shared& shared_;
  const int slice_;
  const Slot slot_;
  Quad<M> sums_[4 * kOwn][3] = {};
};

}  // namespace fastdet::dilated_chain
