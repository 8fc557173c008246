// Linear assignment on the CPU. A thread owns a problem. It copies its costs so that a row is contiguous, and a step of
// the search then relaxes a vector of columns at a time.
#include "common/cpu.h"

#include <bit>
#include <cmath>
#include <vector>

#include "linear_assignment/linear_assignment.h"

namespace fastdet::assignment {
namespace {

using V = simd::Vec<double>;
constexpr int kLanes = simd::lanes<double>;

// Rows of `width` doubles, padded with forbidden pairs. False if a cost is NaN or -inf.
template <class T>
bool copy_costs(const Problem<T>& problem, int width, double* costs) {
  auto allowed = V{} == 0;
  for (int first = 0; first < width; first += kLanes) {
    const int count = problem.columns - first;
    for (int row = 0; row < problem.rows; ++row) {
      V values = simd::broadcast(kInfinity);
      if (count >= kLanes) {
#pragma GCC unroll 8
        for (int i = 0; i < kLanes; ++i) values[i] = problem.at(row, first + i);
      } else {
        for (int i = 0; i < count; ++i) values[i] = problem.at(row, first + i);
      }
      allowed &= values > -kInfinity;
      simd::store(costs + int64_t{row} * width + first, values);
    }
  }
  return !simd::bits(~allowed);
}

// Shortens the paths that can go through `row`, and returns the least distance of an open column.
double relax(const State& state, const double* costs, int width, int row, double reached) {
  const double base = reached - state.row_dual[row];
  V least = simd::broadcast(kInfinity);
  for (int j = 0; j < width; j += kLanes) {
    const V closed = simd::load(state.closed + j), before = simd::load(state.distance + j);
    const V through = base + simd::load(costs + j) - simd::load(state.column_dual + j) + closed;
    const auto shorter = through < before;
    const V distance = shorter ? through : before;
    simd::store(state.distance + j, distance);
    simd::store(state.via + j, shorter ? simd::broadcast(int64_t{row}) : simd::load(state.via + j));
    least = lesser(distance + closed, least);
  }
  double result = kInfinity;
  for (int i = 0; i < kLanes; ++i) result = lesser(least[i], result);
  return result;
}

// Of the open columns at that distance, the first that is free, or else the first.
int nearest(const State& state, int width, double distance) {
  int first = -1;
  for (int j = 0; j < width; j += kLanes) {
    const auto equal = simd::load(state.distance + j) + simd::load(state.closed + j) == distance;
    for (uint32_t lanes = simd::bits(equal); lanes; lanes &= lanes - 1) {
      const int column = j + std::countr_zero(lanes);
      if (state.row_of[column] < 0) return column;
      if (first < 0) first = column;
    }
  }
  return first;
}

// False if some row can reach no free column.
bool solve(const State& state, const double* costs, int rows, int width) {
  std::vector<int> closed;
  for (int first_row = 0; first_row < rows; ++first_row) {
    double reached = 0;
    for (int row = first_row; row >= 0; row = state.row_of[closed.back()]) {
      reached = relax(state, costs + int64_t{row} * width, width, row, reached);
      if (!std::isfinite(reached)) return false;
      closed.push_back(nearest(state, width, reached));
      state.closed[closed.back()] = kInfinity;
    }
    for (const int column : closed) state.reopen(column, reached);
    state.augment(first_row, closed.back(), reached);
    std::fill_n(state.distance, width, kInfinity);
    closed.clear();
  }
  return true;
}

}  // namespace

void run(const Params& params, Context& context) {
  int most = 0;
  for (int64_t number = 0; number < params.problems; ++number) {
    FASTDET_CHECK(params.counts[number] >= 0 && params.counts[number] <= params.max_boxes,
                  "linear_assignment: counts must be from 0 to ", params.max_boxes, ", the last size of cost, got ",
                  params.counts[number]);
    most = std::max<int>(most, params.counts[number]);
  }
  const int workers = std::min<int64_t>(thread_count(), params.problems);
  const int64_t size = round_up(std::max(most, params.queries), kLanes);
  const int64_t words = (State::kWords + std::min(most, params.queries)) * size;
  double* memory = context.scratch<double>(workers * words);
  dispatch_math(params.dtype, [&]<class T>(T) {
    parallel_tasks(params.problems, workers, [&](int64_t number, int worker) {
      const Problem<T> problem(params, number);
      const State state(memory + worker * words, size);
      double* costs = memory + worker * words + State::kWords * size;
      const int width = round_up(problem.columns, kLanes);
      for (int i = 0; i < width; ++i) state.clear(i);
      const bool solved = copy_costs(problem, width, costs) && solve(state, costs, problem.rows, width);
      for (int box = 0; box < params.max_boxes; ++box) problem.result[box] = state.query_of(problem, box, solved);
    });
  });
}

}  // namespace fastdet::assignment
