// The overlap of every rotated box of one list with every box of another, or with the box in the same row, and the
// gradient of ProbIoU. common/rotated_box.h has the maths.
#pragma once

#include "common/context.h"
#include "common/rotated_box.h"

namespace fastdet::rotated {

struct Lists {
  Settings settings;   // its dtype is that of every tensor
  const void* boxes1;  // [batch, rows, 5]
  const void* boxes2;  // [batch, columns, 5]
  int64_t batch, rows, columns;

  // Lists of one box, which is how aligned pairs come.
  bool is_aligned() const { return rows == 1 && columns == 1; }
};

struct ForwardParams {
  Lists lists;     // none is empty
  void* overlaps;  // [batch, rows, columns]
};

// The gradient of one list's boxes. ProbIoU is symmetric, so it may be either list.
struct BackwardParams {
  Settings settings;
  const void* own;     // [batch, own_count, 5], not empty
  const void* others;  // [batch, other_count, 5]
  int64_t batch, own_count, other_count;
  const void* grad;  // [batch, own_count × other_count], with these strides inside an image
  int64_t own_stride, other_stride;
  void* gradient;  // as `own`

  bool is_aligned() const { return own_count == 1 && other_count == 1; }
};

void run(const ForwardParams& params, Context& context);
void run(const BackwardParams& params, Context& context);

}  // namespace fastdet::rotated
