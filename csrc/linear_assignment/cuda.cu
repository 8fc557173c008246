// Linear assignment on the GPU, in one launch. A block owns one problem. A thread owns every kThreads-th column, so a
// step of the search is one pass over a row of costs and one reduction, with one barrier. The reduction takes the
// maximum of unique ranks, so ties are always broken alike. The state is in shared memory where it fits. Bound by
// latency: the steps of a problem follow one another, and there are a few for each row.
#include "common/select.h"
#include "linear_assignment/linear_assignment.h"

namespace fastdet::assignment {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarpSize;
constexpr int kSharedSide = 1000;  // the most queries or boxes whose state fits in 48 KB

struct Shared {
  Rank<double> by_warp[2][kWarps];  // steps use the two in turn
  double state[State::kWords * kSharedSide];
};

// Shortens the paths that can go through `row`. Ranks this thread's open columns: nearest, then free, then first.
template <class T>
__device__ __forceinline__ Rank<double> relax(const Problem<T>& problem, const State& state, int row, double reached) {
  const double base = reached - state.row_dual[row];
  Rank<double> best = 0;
  for (int column = threadIdx.x; column < problem.columns; column += kThreads) {
    if (state.closed[column] != 0) continue;
    const double through = base + problem.at(row, column) - state.column_dual[column];
    if (through < state.distance[column]) state.distance[column] = through, state.via[column] = row;
    best = greater(make_rank(-state.distance[column], column + (state.row_of[column] < 0 ? 0 : kMaxSide)), best);
  }
  return best;
}

// False if some row can reach no free column.
template <class T>
__device__ __forceinline__ bool solve(const Problem<T>& problem, const State& state, Shared& shared) {
  int turn = 0;
  for (int first_row = 0; first_row < problem.rows; ++first_row) {
    double reached = 0;
    int last = 0;
    for (int row = first_row; row >= 0; row = state.row_of[last]) {
      Rank<double> best = warp_best(relax(problem, state, row, reached));
      Rank<double>* by_warp = shared.by_warp[turn ^= 1];
      if (lane_index() == 0) by_warp[warp_index()] = best;
      __syncthreads();
      for (int warp = 0; warp < kWarps; ++warp) best = greater(by_warp[warp], best);
      reached = -score_of<double>(best), last = index_of(best) % kMaxSide;
      if (!(fabs(reached) < kInfinity)) return false;
      if (last % kThreads == static_cast<int>(threadIdx.x)) state.closed[last] = kInfinity;
    }
    for (int column = threadIdx.x; column < problem.columns; column += kThreads) {
      if (state.closed[column] != 0) state.reopen(column, reached);
      state.distance[column] = kInfinity;
    }
    __syncthreads();
    if (threadIdx.x == 0) state.augment(first_row, last, reached);
    __syncthreads();
  }
  return true;
}

// The launch bounds ask for an occupancy of one block for each SM, so that the compiler never spills to fit more.
template <class T>
__global__ void __launch_bounds__(kThreads, 1) solve_kernel(Params params, int64_t size, double* large_states) {
  auto& shared = shared_memory<Shared>();
  const Problem<T> problem(params, blockIdx.x);
  const State state(large_states ? large_states + blockIdx.x * size * State::kWords : shared.state, size);
  for (int i = threadIdx.x; i < problem.columns; i += kThreads) state.clear(i);

  // This pass is coalesced, and leaves the costs in the cache for the search, which reads across it.
  bool allowed = true;
  for (int query = warp_index(); query < params.queries; query += kWarps) {
    const T* costs = problem.cost + int64_t{query} * params.max_boxes;
    for (int box = lane_index(); box < problem.boxes; box += kWarpSize) allowed &= costs[box] > -kInfinity;
  }
  const bool solved = __syncthreads_and(allowed) && solve(problem, state, shared);
  for (int box = threadIdx.x; box < params.max_boxes; box += kThreads) {
    problem.result[box] = state.query_of(problem, box, solved);
  }
}

}  // namespace

void run(const Params& params, Context& context) {
  const int64_t size = greater(params.queries, params.max_boxes), words = State::kWords * size;
  double* large_states = size > kSharedSide ? context.scratch<double>(params.problems * words) : nullptr;
  const size_t shared_bytes = sizeof(Shared::by_warp) + (large_states ? 0 : words * sizeof(double));
  dispatch_math(params.dtype, [&]<class T>(T) {
    launch(context, solve_kernel<T>, blocks_for(params.problems, 1), kThreads, shared_bytes, params, size,
           large_states);
  });
}

}  // namespace fastdet::assignment
