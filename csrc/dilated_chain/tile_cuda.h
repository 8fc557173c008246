// The CUDA kernels share one shape of block: 12 quads of columns by 16 rows of threads, so a tile is 48 columns wide.
// That is the default bottleneck, and it divides the 384 and 768 channels of AFE-SSD's maps. A thread holds one quad of
// every 16th row. Which threads are neighbours follows the memory, so that both layouts coalesce.
#pragma once

#include "common/cuda.h"
#include "dilated_chain/norms.h"

namespace fastdet::dilated_chain {

inline constexpr int kQuads = 12, kColumns = 4 * kQuads;
inline constexpr int kThreadRows = 16;
inline constexpr int kThreads = kQuads * kThreadRows;
inline constexpr int kWarps = kThreads / kWarpSize;

// Rows per thread of a tile of pixels. Eight would need about 170 registers, at the very edge of what lets two blocks
// share a multiprocessor. Doubles get half as many, to fit the same registers and shared memory.
template <class T>
inline constexpr int kTall = 24 / sizeof(Math<T>);
template <class T>
inline constexpr int kTilePixels = kTall<T> * kThreadRows;
inline constexpr int kSquare = kColumns / kThreadRows;

template <class T>
using Quad = Pack<T, 4>;

struct Slot {
  int row, column;
};

// The part of a strided matrix from a tile's corner onwards. Beyond its edge it reads as zero and ignores writes.
template <class T>
struct View {
  T* data;
  int64_t row_stride, column_stride;
  int rows, columns;

  __device__ __forceinline__ View from(int row, int column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride, rows - row, columns - column};
  }

  __device__ __forceinline__ View transposed() const { return {data, column_stride, row_stride, columns, rows}; }

  __device__ __forceinline__ Slot slot() const {
    const int thread = threadIdx.x;
    return column_stride == 1 ? Slot{thread / kQuads, thread % kQuads * 4}
                              : Slot{thread % kThreadRows, thread / kThreadRows * 4};
  }

  __device__ __forceinline__ bool packed() const {
    return column_stride == 1 && row_stride % 4 == 0 && columns % 4 == 0 &&
           reinterpret_cast<uintptr_t>(data) % alignof(Quad<std::remove_const_t<T>>) == 0;
  }
};

// `data` is laid out like `map`.
template <class T>
__device__ __forceinline__ View<T> view_of(const Map& map, void* data, const Span& span) {
  return {static_cast<T*>(data) + span.offset, map.pixel_stride, map.channel_stride, span.count, map.channels};
}

// A span's rows of one head, in a stage's output or its gradient.
template <class M>
__device__ __forceinline__ View<M> outputs_of(const Stage& stage, M* data, int head, const Span& span) {
  return {data + (int64_t{head} * stage.input.pixels() + span.first) * stage.outputs, stage.outputs, 1, span.count,
          stage.outputs};
}

template <class M>
__device__ __forceinline__ View<const M> weights_of(const Stage& stage, int head) {
  const M* weight = static_cast<const M*>(stage.state.parameters) + stage.head[head].weight;
  return {weight, stage.head[head].weight_stride, 1, stage.outputs, stage.input.channels};
}

// A thread's part of a tile.
template <class T, int Rows>
struct Fragment {
  Quad<T> at[Rows];
};

// Calls `whole(r, address)` for each quad of a thread's fragment that is in the view, or, where quads are not aligned
// runs of memory, `single(r, i, address)` for each element.
template <int Rows, class T, class Whole, class Single>
__device__ __forceinline__ void visit(const View<T>& view, Slot slot, Whole whole, Single single) {
  const View<T> own = view.from(slot.row, slot.column);
  const int64_t step = kThreadRows * own.row_stride;
  if (view.packed()) {
    T* address = own.data;
#pragma unroll
    for (int r = 0; r < Rows; ++r, address += step) {
      if (own.columns > 0 && r * kThreadRows < own.rows) whole(r, address);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i >= own.columns) return;
    T* address = own.data + i * own.column_stride;
#pragma unroll
    for (int r = 0; r < Rows; ++r, address += step) {
      if (r * kThreadRows < own.rows) single(r, i, address);
    }
  }
}

template <int Rows, class T>
__device__ __forceinline__ auto fetch(const View<T>& view, Slot slot) {
  Fragment<std::remove_const_t<T>, Rows> fragment{};
  visit<Rows>(
      view, slot, [&](int r, const T* address) { fragment.at[r] = load_pack<4>(address); },
      [&](int r, int i, const T* address) { fragment.at[r][i] = *address; });
  return fragment;
}

template <class T, int Rows>
__device__ __forceinline__ void put(const View<T>& view, Slot slot, const Fragment<T, Rows>& fragment) {
  visit<Rows>(
      view, slot, [&](int r, T* address) { store_pack(address, fragment.at[r]); },
      [&](int r, int i, T* address) { *address = fragment.at[r][i]; });
}

// Calls `body(r, i)` for each element of a fragment.
template <int Rows, class Body>
__device__ __forceinline__ void for_each(Body body) {
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
#pragma unroll
    for (int i = 0; i < 4; ++i) body(r, i);
  }
}

template <class To, class From, int Rows>
__device__ __forceinline__ Fragment<To, Rows> convert(const Fragment<From, Rows>& fragment) {
  Fragment<To, Rows> result;
  for_each<Rows>([&](int r, int i) { result.at[r][i] = static_cast<To>(fragment.at[r][i]); });
  return result;
}

// A tile in shared memory. The spare quad puts neighbouring rows in different banks.
template <class M, int Rows>
struct SharedTile {
  Quad<M> at[Rows * kThreadRows][kQuads + 1];

  __device__ __forceinline__ void keep(Slot slot, const Fragment<M, Rows>& fragment) {
#pragma unroll
    for (int r = 0; r < Rows; ++r) at[slot.row + r * kThreadRows][slot.column / 4] = fragment.at[r];
  }
};

template <class M, int Rows>
struct Operands {
  SharedTile<M, Rows> left;
  SharedTile<M, kSquare> right;

  // sums += left × right, over `depth` or the tile's width. With 6 rows, 10 loads of 16 bytes feed 96 multiply-adds.
  __device__ __forceinline__ void multiply(Slot slot, int depth, Fragment<M, Rows>& sums) const {
    const int quads = min(kQuads, ceil_div(depth, 4));
#pragma unroll 2
    for (int q = 0; q < quads; ++q) {
      Quad<M> b[4];
#pragma unroll
      for (int d = 0; d < 4; ++d) b[d] = right.at[4 * q + d][slot.column / 4];
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        const Quad<M> a = left.at[slot.row + r * kThreadRows][q];
        for_each<4>([&](int d, int i) { sums.at[r][i] = fma(a[d], b[d][i], sums.at[r][i]); });
      }
    }
  }
};

// Adds two quads a thread down the columns of the block.
template <class M>
struct ColumnSums {
  Quad<M> at[2][kThreadRows][kQuads];

  // The first `kColumns` threads get the two sums of the column with their number. It holds one barrier.
  __device__ __forceinline__ Pack<M, 2> add(Slot slot, const Quad<M>& first, const Quad<M>& second) {
    at[0][slot.row][slot.column / 4] = first;
    at[1][slot.row][slot.column / 4] = second;
    __syncthreads();
    Pack<M, 2> sums{};
    if (threadIdx.x >= kColumns) return sums;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      sums[0] += at[0][row][threadIdx.x / 4][threadIdx.x % 4];
      sums[1] += at[1][row][threadIdx.x / 4][threadIdx.x % 4];
    }
    return sums;
  }
};

// N channels of a folded norm, `step` apart, and zero past the last channel.
template <class M, int N = 4>
struct Affine {
  M mean[N], scale[N], shift[N];

  __device__ __forceinline__ Affine(const M* table, int stride, int first, int channels, int step = 1) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int channel = first + i * step;
      mean[i] = channel < channels ? table[kMean * stride + channel] : 0;
      scale[i] = channel < channels ? table[kScale * stride + channel] : 0;
      shift[i] = channel < channels ? table[kShift * stride + channel] : 0;
    }
  }

  __device__ __forceinline__ Affine(const Stage& stage, int head, int first, int step = 1)
      : Affine(row_of<M>(stage.state, kMean) + stage.head[head].norm.first, stage.state.normed, first,
               stage.input.channels, step) {}

  __device__ __forceinline__ M operator()(M x, int i) const { return fma(x - mean[i], scale[i], shift[i]); }
};

// Keeps a NaN, as torch's does.
template <class M>
__device__ __forceinline__ M relu(M x) {
  return x < 0 ? 0 : x;
}

// The tile of a map that this block owns, in a grid of `tiles_of` blocks that takes channels first.
struct Place {
  int index, channel;  // the span's, and the first one
  Span span;
};

template <class T>
unsigned tiles_of(const Map& map) {
  return blocks_for(int64_t{map.spans(kTilePixels<T>)} * ceil_div(map.channels, kColumns), 1);
}

template <class T>
__device__ __forceinline__ Place place_in(const Map& map) {
  const int blocks = ceil_div(map.channels, kColumns), index = blockIdx.x / blocks;
  return {index, static_cast<int>(blockIdx.x % blocks) * kColumns, map.span(index, kTilePixels<T>)};
}

}  // namespace fastdet::dilated_chain
