// One launch each way, bound by bandwidth. A team of neighbouring lanes shares a row, so that a warp reads one run of
// memory whatever the number of classes. The second pass over a row finds it in cache.
#include "common/cuda.h"

#include <algorithm>
#include <bit>

#include "multibox/multibox.h"

namespace fastdet::multibox {
namespace {

constexpr int kThreads = 256;
constexpr int kLogitsPerLane = 4;

struct Team {
  int width, lane;
  int64_t row;
  bool has_row;  // the last block's spare teams stand on the last row, since every lane must join the shuffles

  __device__ Team(int lanes, int64_t rows) : width(lanes), lane(threadIdx.x & (lanes - 1)) {
    const int64_t number = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> (__ffs(lanes) - 1);
    has_row = number < rows;
    row = has_row ? number : rows - 1;
  }
};

template <class T>
struct Softmax {
  T peak = std::numeric_limits<T>::lowest(), total = 0;

  __device__ __forceinline__ Softmax(const Team& team, const T* logits, int count) {
    for (int i = team.lane; i < count; i += team.width) peak = greater(logits[i], peak);
    for (int gap = team.width / 2; gap > 0; gap /= 2) peak = greater(__shfl_xor_sync(kFullWarp, peak, gap), peak);
    for (int i = team.lane; i < count; i += team.width) total += std::exp(logits[i] - peak);
    for (int gap = team.width / 2; gap > 0; gap /= 2) total += __shfl_xor_sync(kFullWarp, total, gap);
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) forward_kernel(const ForwardParams params, int width) {
  const Team team(width, params.inputs.rows);
  const Row<T> row(params.inputs, team.row);
  const Softmax<T> softmax(team, row.logits(), params.inputs.classes);
  if (!team.has_row || team.lane > 0) return;
  static_cast<T*>(params.class_losses)[team.row] = row.class_loss(softmax.peak, softmax.total);
  static_cast<T*>(params.box_losses)[team.row] = row.box_loss();
}

// A row with no gradient, as most are after mining, is written without being read.
template <class T>
__global__ void __launch_bounds__(kThreads, 4) backward_kernel(const BackwardParams params, int width) {
  const int classes = params.inputs.classes;
  const Team team(width, params.inputs.rows);
  const Row<T> row(params.inputs, team.row);
  const T grad = static_cast<const T*>(params.class_grads)[team.row];
  const Softmax<T> softmax(team, row.logits(), grad == 0 ? 0 : classes);
  if (!team.has_row) return;
  T* target = static_cast<T*>(params.grad_logits) + team.row * classes;
  for (int i = team.lane; i < classes; i += width) {
    target[i] = grad == 0 ? 0 : grad * row.class_slope(i, softmax.peak, softmax.total);
  }
  if (team.lane > 0) return;
  const T box_grad = static_cast<const T*>(params.box_grads)[team.row];
  static_cast<Box<T>*>(params.grad_deltas)[team.row] = row.box_gradient(box_grad);
}

template <class Params>
void launch_teams(void (*kernel)(Params, int), const Params& params, Context& context) {
  const unsigned wanted = std::min(ceil_div(params.inputs.classes, kLogitsPerLane), int{kWarpSize});
  const int width = std::bit_ceil(wanted);
  launch(context, kernel, blocks_for(params.inputs.rows, kThreads / width), kThreads, 0, params, width);
}

}  // namespace

void run(const ForwardParams& params, Context& context) {
  dispatch_math(params.inputs.dtype, [&]<class T>(T) { launch_teams(forward_kernel<T>, params, context); });
}

void run(const BackwardParams& params, Context& context) {
  dispatch_math(params.inputs.dtype, [&]<class T>(T) { launch_teams(backward_kernel<T>, params, context); });
}

}  // namespace fastdet::multibox
