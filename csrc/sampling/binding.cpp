#include "common/binding.h"

#include "sampling/sampling.h"

namespace fastdet::sampling {
namespace {

constexpr int64_t kMaxRows = 1 << 30;

Tensor sample_matches(Tensor matches, Tensor keys, int64_t count, double positive_fraction) {
  Call call("sample_matches", matches);
  call.require_integer("matches", matches);
  call.require_shape("matches", matches, {kAny, kAny});
  call.require_dtype("keys", keys, Dtype::Float);
  call.require_shape("keys", keys, sizes_of(matches));
  call.require(matches.size(1) <= kMaxRows, "matches may have at most ", kMaxRows, " columns, got ", matches.size(1));
  call.require(count >= 0 && count <= kMaxRows, "count must be from 0 to ", kMaxRows, ", got ", count);
  call.require(positive_fraction >= 0 && positive_fraction <= 1, "positive_fraction must be from 0 to 1, got ",
               positive_fraction);
  const Tensor rows = call.empty({matches.size(0), count}, Dtype::Long);
  if (rows.numel() == 0) return rows;
  run(Params{.matches = static_cast<const int64_t*>(call.dense(matches, Dtype::Long).const_data_ptr()),
             .keys = static_cast<const float*>(call.dense(keys, Dtype::Float).const_data_ptr()),
             .images = matches.size(0),
             .prior_count = static_cast<int>(matches.size(1)),
             .count = static_cast<int>(count),
             .max_positives = static_cast<int>(count * positive_fraction),
             .rows = static_cast<int64_t*>(rows.data_ptr())},
      call);
  return rows;
}

FASTDET_OP(sample_matches);

}  // namespace
}  // namespace fastdet::sampling
