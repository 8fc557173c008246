// SSD's losses on the GPU, in one launch each way. A subwarp, which is a power of two of neighbouring lanes, owns a
// row. It reduces the row's maximum and then its sum of exponentials by shuffles, in a fixed order, so the result is
// deterministic. Rows are short and seldom aligned, so a block or a warp moves many rows at once, in 16-byte packs.
//
// In a simulated GTX 1080, forward is bound by DRAM, at nine tenths of a copy's traffic a cycle, and backward by the
// chain of loads from a row's gradient to its logits.
#include "common/cuda.h"

#include <algorithm>
#include <bit>

#include "multibox/multibox.h"

namespace fastdet::multibox {
namespace {

constexpr int kThreads = 64;  // so that one image of SSD300 has a block for each of 132 SMs
// In forward, VOC's 21 logits take one lane. Simulated, that is 44k cycles; eight lanes and no staging take 143k.
constexpr int kStagedPerLane = 24;
constexpr int kRowsPerPack = 4;       // so many rows hold a whole number of packs, whatever their length
constexpr int kLogitsPerLane = 4;     // in backward
constexpr int kLogitsPerWarp = 1024;  // in backward, where longer rows are spread over more warps

struct Subwarp {
  int shift, width, lane, number;

  __device__ Subwarp(int shift, int thread)
      : shift(shift), width(1 << shift), lane(thread & (width - 1)), number(thread >> shift) {}

  // Visits this lane's elements of a row. The steps are counted here, where nvcc would divide.
  template <class T, class Visit>
  __device__ __forceinline__ void for_each(const T* row, int count, const Visit& visit) const {
    row += lane;
#pragma unroll 4
    for (int left = (count - lane + width - 1) >> shift; left > 0; --left, row += width) visit(row);
  }
};

// Every lane of the warp must take part.
template <class T>
struct Softmax {
  T peak = std::numeric_limits<T>::lowest(), total = 0;

  template <class Load>
  __device__ __forceinline__ Softmax(const Subwarp& subwarp, const T* logits, int count, const Load& load) {
    constexpr T kLog2E = 1.4426950408889634;  // the product's rounding matters only to terms too small to count
    subwarp.for_each(logits, count, [&](const T* at) { peak = greater(load(at), peak); });
    for (int gap = subwarp.width / 2; gap > 0; gap /= 2) peak = greater(__shfl_xor_sync(kFullWarp, peak, gap), peak);
    subwarp.for_each(logits, count, [&](const T* at) { total += std::exp2((load(at) - peak) * kLog2E); });
    for (int gap = subwarp.width / 2; gap > 0; gap /= 2) total += __shfl_xor_sync(kFullWarp, total, gap);
  }
};

template <class T>
struct Stage {
  alignas(16) T logits[kThreads * kStagedPerLane];

  // All the loads are issued before any is used.
  __device__ __forceinline__ void fill(const T* source, int count) {
    constexpr int kPack = 16 / sizeof(T), kSteps = kStagedPerLane / kPack;
    const int whole = count / kPack;
    uint4 packs[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (i * kThreads + threadIdx.x < whole)
        packs[i] = (reinterpret_cast<const uint4*>(source) + threadIdx.x)[i * kThreads];
    }
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (i * kThreads + threadIdx.x < whole) (reinterpret_cast<uint4*>(logits) + threadIdx.x)[i * kThreads] = packs[i];
    }
    if (const int i = whole * kPack + threadIdx.x; i < count) logits[i] = source[i];
    __syncthreads();
  }
};

// A block's rows pass through shared memory if they fit. Longer ones take a whole warp each, which reads them in place.
template <class T, bool Staged>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const ForwardParams params, int subwarp_shift, int rows_per_block) {
  const int classes = params.inputs.classes;
  const Subwarp subwarp(subwarp_shift, threadIdx.x);
  const int64_t first = uint64_t{blockIdx.x} * static_cast<unsigned>(rows_per_block);
  const int rows = lesser<int64_t>(params.inputs.rows - first, rows_per_block);
  const int own = min(subwarp.number, rows - 1);  // the last block's spare subwarps repeat the last row
  const T* logits = static_cast<const T*>(params.inputs.logits) + first * classes;
  if constexpr (Staged) {
    shared_memory<Stage<T>>().fill(logits, rows * classes);
    logits = shared_memory<Stage<T>>().logits;
  }
  logits += own * classes;
  const Row<T> row(params.inputs, first + own);
  const Softmax<T> softmax(subwarp, logits, classes, [](const T* at) { return *at; });
  if (subwarp.number >= rows || subwarp.lane > 0) return;
  static_cast<T*>(params.class_losses)[first + own] = row.class_loss(logits, softmax.peak, softmax.total);
  static_cast<T*>(params.box_losses)[first + own] = row.box_loss();
}

// A warp clears [begin, end) of an aligned array.
template <class T>
__device__ __forceinline__ void clear(T* values, int begin, int end, int lane) {
  constexpr int kPack = 16 / sizeof(T);
  const int first_pack = ceil_div(begin, kPack), end_pack = end / kPack;
  for (int i = first_pack + lane; i < end_pack; i += kWarpSize) reinterpret_cast<uint4*>(values)[i] = {};
  if (begin + lane < min(first_pack * kPack, end)) values[begin + lane] = 0;
  if (const int i = max(first_pack, end_pack) * kPack + lane; i < end) values[i] = 0;
}

// The lanes whose rows have a gradient, for each warp.
struct LiveLanes {
  int lists[kThreads / kWarpSize][kWarpSize];
};

// After mining, most rows have no gradient. A warp's subwarps divide those that have one, and it then clears the runs
// between them without reading them. Simulated, that is 58k cycles; clearing every row first takes 65k.
template <class T>
__global__ void __launch_bounds__(kThreads, 8)  // left to itself, ptxas spills fp64 on sm_90
    backward_kernel(const BackwardParams params, int subwarp_shift, int rows_per_warp) {
  const int classes = params.inputs.classes, lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int64_t first = (int64_t{blockIdx.x} * (kThreads / kWarpSize) + warp) * rows_per_warp;
  const int rows = lesser<int64_t>(params.inputs.rows - first, rows_per_warp);
  if (rows <= 0) return;
  const T* class_grads = static_cast<const T*>(params.class_grads) + first;
  T* grad_logits = static_cast<T*>(params.grad_logits) + first * classes;

  const int64_t own = first + min(lane, rows - 1);
  const T own_grad = __ldg(class_grads + min(lane, rows - 1)), box_grad = static_cast<const T*>(params.box_grads)[own];
  const Row<T> own_row(params.inputs, own);
  const bool is_live = lane < rows && own_grad != 0;
  const unsigned live = __ballot_sync(kFullWarp, is_live);
  const int live_count = __popc(live);
  int* list = shared_memory<LiveLanes>().lists[warp];
  if (is_live) list[__popc(live & ((1u << lane) - 1))] = lane;
  if (lane < rows) static_cast<Box<T>*>(params.grad_deltas)[own] = own_row.box_gradient(box_grad);
  __syncwarp();

  const Subwarp subwarp(subwarp_shift, lane);
  for (int done = 0; done < live_count; done += kWarpSize >> subwarp.shift) {
    const int index = list[min(done + subwarp.number, live_count - 1)];
    const int count = done + subwarp.number < live_count ? classes : 0;
    const Row<T> row(params.inputs, first + index);
    const T grad = __ldg(class_grads + index);
    const Softmax<T> softmax(subwarp, row.logits(), count, [](const T* at) { return __ldg(at); });
#pragma unroll 1
    for (int i = subwarp.lane; i < count; i += subwarp.width) {
      grad_logits[index * classes + i] =
          grad * row.class_slope(__ldg(row.logits() + i), i, softmax.peak, softmax.total);
    }
  }
  for (int i = 0; i <= live_count; ++i) {
    const int begin = i > 0 ? list[i - 1] + 1 : 0, end = i < live_count ? list[i] : rows;
    if (begin < end) clear(grad_logits, begin * classes, end * classes, lane);
  }
}

// The log2 of the lanes in a subwarp.
int subwarp_shift(int classes, int per_lane) {
  return std::bit_width<unsigned>(std::min(ceil_div(classes, per_lane), int{kWarpSize}) - 1);
}

}  // namespace

void run(const ForwardParams& params, Context& context) {
  const int shift = subwarp_shift(params.inputs.classes, kStagedPerLane), rows = kThreads >> shift;
  const unsigned blocks = blocks_for(params.inputs.rows, rows);
  dispatch_math(params.inputs.dtype, [&]<class T>(T) {
    if (rows < kRowsPerPack) return launch(context, forward_kernel<T, false>, blocks, kThreads, 0, params, shift, rows);
    launch(context, forward_kernel<T, true>, blocks, kThreads, sizeof(Stage<T>), params, shift, rows);
  });
}

void run(const BackwardParams& params, Context& context) {
  const int classes = params.inputs.classes;
  const int rows = std::clamp(kLogitsPerWarp / classes / kRowsPerPack * kRowsPerPack, kRowsPerPack, kWarpSize);
  const unsigned blocks = blocks_for(params.inputs.rows, rows * (kThreads / kWarpSize));
  dispatch_math(params.inputs.dtype, [&]<class T>(T) {
    launch(context, backward_kernel<T>, blocks, kThreads, sizeof(LiveLanes), params,
           subwarp_shift(classes, kLogitsPerLane), rows);
  });
}

}  // namespace fastdet::multibox
