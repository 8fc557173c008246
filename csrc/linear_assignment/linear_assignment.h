// The linear assignment problem, by shortest augmenting paths (Jonker and Volgenant, 1987; Crouse, 2016). The rows are
// the smaller of queries and boxes. Each row in turn runs Dijkstra's search over reduced costs until it reaches a free
// column, and the pairs along that path are flipped. All sums are in double and in one order, so devices agree on ties.
#pragma once

#include <limits>

#include "common/box.h"
#include "common/context.h"

namespace fastdet::assignment {

inline constexpr int kUnassigned = -1, kUnsolved = -2;
inline constexpr int kMaxSide = 1 << 30;
inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Params {
  Dtype dtype;            // float32 or float64
  const void* cost;       // [problems, queries, max_boxes]
  const int64_t* counts;  // [problems]
  int64_t problems;
  int queries, max_boxes;
  int64_t* result;  // [problems, max_boxes]
};

void run(const Params& params, Context& context);

template <class T>
struct Problem {
  const T* cost;
  int64_t* result;
  int boxes, rows, columns;
  bool rows_are_boxes;
  int64_t row_stride, column_stride;

  FASTDET_HOST_DEVICE Problem(const Params& params, int64_t number)
      : cost(static_cast<const T*>(params.cost) + number * params.queries * params.max_boxes),
        result(params.result + number * params.max_boxes),
        boxes(lesser<int64_t>(greater<int64_t>(params.counts[number], 0), params.max_boxes)),
        rows(lesser(boxes, params.queries)),
        columns(greater(boxes, params.queries)),
        rows_are_boxes(boxes <= params.queries),
        row_stride(rows_are_boxes ? 1 : params.max_boxes),
        column_stride(rows_are_boxes ? params.max_boxes : 1) {}

  FASTDET_HOST_DEVICE T at(int row, int column) const { return cost[row * row_stride + column * column_stride]; }
};

// One problem's arrays, each of `size` entries, in kWords × `size` doubles of memory.
struct State {
  static constexpr int kWords = 6;

  double *row_dual, *column_dual;
  double* distance;  // from the search's first row to each column
  double* closed;    // infinite once a column's distance is final, and 0 before
  int64_t* via;      // the row before each column on its shortest path
  int *row_of, *column_of;

  FASTDET_HOST_DEVICE State(double* memory, int64_t size)
      : row_dual(memory),
        column_dual(memory + size),
        distance(memory + 2 * size),
        closed(memory + 3 * size),
        via(reinterpret_cast<int64_t*>(memory + 4 * size)),
        row_of(reinterpret_cast<int*>(memory + 5 * size)),
        column_of(row_of + size) {}

  FASTDET_HOST_DEVICE void clear(int i) const {
    row_dual[i] = column_dual[i] = closed[i] = 0;
    distance[i] = kInfinity;
    via[i] = row_of[i] = column_of[i] = kUnassigned;
  }

  // After a search that ended at the distance `reached`: keeps a closed column's reduced costs from going negative.
  FASTDET_HOST_DEVICE void reopen(int column, double reached) const {
    const double slack = reached - distance[column];
    column_dual[column] -= slack;
    if (row_of[column] >= 0) row_dual[row_of[column]] += slack;
    closed[column] = 0;
  }

  // Flips the pairs on the path from `first_row` to the free `column`.
  FASTDET_HOST_DEVICE void augment(int first_row, int column, double reached) const {
    row_dual[first_row] += reached;
    while (column >= 0) {
      const int row = row_of[column] = static_cast<int>(via[column]), next = column_of[row];
      column_of[row] = column;
      column = next;
    }
  }

  template <class T>
  FASTDET_HOST_DEVICE int query_of(const Problem<T>& problem, int box, bool solved) const {
    if (box >= problem.boxes) return kUnassigned;
    return !solved ? kUnsolved : problem.rows_are_boxes ? column_of[box] : row_of[box];
  }
};

}  // namespace fastdet::assignment
