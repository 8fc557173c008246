// Finds which of 32 boxes may overlap a query box enough to change it, by binary search. Their shrunk boxes must
// intersect, and so must their area intervals (overlap_filter.h). That makes six conditions, each of which compares one
// key of an indexed box with one bound of the query. For each condition, the index holds the 32 keys in order, and for
// each position a bit mask of the boxes before it. A query is six searches and the AND of their masks.
#pragma once

#include "common/select.h"
#include "nms/overlap_filter.h"

namespace fastdet::suppression {

class OverlapIndex {
 public:
  static constexpr int kKeys = 6, kBuilders = 2 * kKeys;

  // Each of kBuilders warps calls this with the same box in each lane, and sorts half of the keys of one condition.
  template <class T>
  __device__ __forceinline__ void build(int builder, const Box<T>& box, const OverlapFilter<T>& filter) {
    constexpr int kEach = kWarpSize / 2;
    const ShrunkBox shrunk = filter.shrink(box);
    const Interval areas = filter.area_interval(box);
    const int key = builder / 2, first = lane_index() % 2 * kEach;
    const float low = key % 3 == 0 ? shrunk.x1 : key % 3 == 1 ? shrunk.y1 : areas.low;
    const float high = key % 3 == 0 ? shrunk.x2 : key % 3 == 1 ? shrunk.y2 : areas.high;
    float* keys = unsorted_[builder];
    keys[lane_index()] = distinct(key < 3 ? low : -high, lane_index());
    __syncwarp();
    const float own = keys[builder % 2 * kEach + lane_index() / 2];
    const Pack<float, kEach> others = load_pack<kEach>(keys + first);
    unsigned before = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) before |= unsigned{others[i] < own} << i;
    before <<= first;
    before |= __shfl_xor_sync(kFullWarp, before, 1);
    if (first > 0) return;
    const int place = __popc(before);
    sorted_[key][place] = own;
    if (place == kWarpSize - 1) before = kFullWarp;  // a search cannot pass the last key
    sorted_[key][kWarpSize + place] = __uint_as_float(before);
  }

  // A bit for each box that may overlap `box` enough.
  template <class T>
  __device__ __forceinline__ unsigned near(const Box<T>& box, const OverlapFilter<T>& filter) const {
    const ShrunkBox shrunk = filter.shrink(box);
    const Interval areas = filter.area_interval(box);
    const float bounds[kKeys] = {shrunk.x2, shrunk.y2, areas.high, -shrunk.x1, -shrunk.y1, -areas.low};
    const float* places[kKeys];
#pragma unroll
    for (int key = 0; key < kKeys; ++key) places[key] = sorted_[key];
#pragma unroll
    for (int step = kWarpSize / 2; step > 0; step /= 2) {
      float probes[kKeys];
#pragma unroll
      for (int key = 0; key < kKeys; ++key) probes[key] = places[key][step - 1];
#pragma unroll
      for (int key = 0; key < kKeys; ++key) places[key] = probes[key] <= bounds[key] ? places[key] + step : places[key];
    }
    unsigned bits[kKeys];
#pragma unroll
    for (int key = 0; key < kKeys; ++key) bits[key] = __float_as_uint(places[key][kWarpSize]);
    return bits[0] & bits[1] & bits[2] & bits[3] & bits[4] & bits[5];
  }

 private:
  // A little less than `key`, with the box's number in its last bits, so that no two are equal.
  static __device__ __forceinline__ float distinct(float key, int i) {
    const float lower = key - (fabsf(key) * 0x1p-16f + std::numeric_limits<float>::min());
    return __uint_as_float((__float_as_uint(lower) & ~(kWarpSize - 1u)) | i);
  }

  alignas(16) float unsorted_[kBuilders][kWarpSize];
  float sorted_[kKeys][2 * kWarpSize];  // the keys, and then the words of bits
};

}  // namespace fastdet::suppression
