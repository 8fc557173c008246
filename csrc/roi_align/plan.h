// What the CPU kernels work from: every bin's taps, found once for all channels, and the RoIs of each map.
#pragma once

#include <numeric>
#include <tuple>
#include <vector>

#include "common/cpu.h"
#include "common/resample.h"
#include "roi_align/roi_align.h"

namespace fastdet::roi {

template <class Real>
class Plan {
 public:
  explicit Plan(const Params& params) : down_(params.pooled.height), lists_(down_ + params.pooled.width) {
    place_regions(params);
    list_taps();
  }

  const Region<Real>& region(int roi) const { return regions_[roi]; }
  Taps<Real> rows(int roi, int bin) const { return taps(int64_t{roi} * lists_ + bin, 1); }
  Taps<Real> columns(int roi, int bin) const { return rows(roi, down_ + bin); }

  // How many pixels the RoI reads in one channel.
  int64_t reads(int roi) const {
    const int64_t first = int64_t{roi} * lists_;
    return taps(first, down_).size() * taps(first + down_, lists_ - down_).size();
  }

  // The valid RoIs by level, then image, then from top to bottom, so that neighbours find their pixels in the cache.
  std::span<const int> sorted() const { return sorted_; }

  std::span<const int> on_map(int level, int64_t image) const {
    return std::ranges::equal_range(sorted_, std::pair(level, image), {},
                                    [&](int roi) { return std::pair(regions_[roi].level, regions_[roi].image); });
  }

 private:
  Taps<Real> taps(int64_t list, int count) const {
    return {taps_.data() + starts_[list], taps_.data() + starts_[list + count]};
  }

  void place_regions(const Params& params) {
    std::vector<std::tuple<int, int64_t, int, int, int>> keys;
    for (int roi = 0; roi < params.pooled.batch; ++roi) {
      const Region<Real>& region = regions_.emplace_back(region_of<Real>(params, roi));
      FASTDET_CHECK(region.status != Status::kBadIndex, "roi_align: row ", roi, " of the boxes (rois) has batch index ",
                    static_cast<const Real*>(params.rois)[int64_t{5} * roi], ", but the batch has ",
                    params.levels[0].map.batch, " images. Only -1, for padding, may lie outside it");
      if (region.status != Status::kValid) continue;
      const Range rows = region.y.pixel_range(0, down_), columns = region.x.pixel_range(0, lists_ - down_);
      keys.emplace_back(region.level, region.image, (rows.begin + rows.end) / (2 * kSortedRows),
                        columns.begin + columns.end, roi);
    }
    std::ranges::sort(keys);
    for (const auto& key : keys) sorted_.push_back(std::get<4>(key));
  }

  // Each chunk of RoIs lists its taps apart, and the lists are then joined.
  void list_taps() {
    const int64_t rois = regions_.size();
    starts_.assign(rois * lists_ + 1, 0);
    std::vector<std::vector<Tap<Real>>> chunks(ceil_div(rois, kChunkRois));
    parallel_for(chunks.size(), 4, [&](int64_t begin, int64_t end) {
      for (int64_t chunk = begin; chunk < end; ++chunk) {
        chunks[chunk] = taps_of(chunk * kChunkRois, std::min((chunk + 1) * kChunkRois, rois));
      }
    });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    taps_.reserve(starts_.back());
    for (const auto& chunk : chunks) taps_.insert(taps_.end(), chunk.begin(), chunk.end());
  }

  // Also leaves each list's length in `starts_`.
  std::vector<Tap<Real>> taps_of(int64_t begin, int64_t end) {
    std::vector<Tap<Real>> taps;
    taps.reserve(4 * (end - begin) * lists_);
    for (int64_t roi = begin; roi < end; ++roi) {
      for (int i = 0; i < lists_; ++i) {
        const Axis<Real>& axis = i < down_ ? regions_[roi].y : regions_[roi].x;
        const size_t before = taps.size();
        axis.for_each_tap(i < down_ ? i : i - down_, [&](Tap<Real> tap) { taps.push_back(tap); });
        starts_[roi * lists_ + i + 1] = taps.size() - before;
      }
    }
    return taps;
  }

  static constexpr int kChunkRois = 64;
  static constexpr int kSortedRows = 16;  // RoIs whose centres share so many rows are taken from left to right

  int down_, lists_;  // a RoI has one list of taps for each row of bins, then one for each column
  std::vector<Region<Real>> regions_;
  std::vector<int> sorted_;
  std::vector<int64_t> starts_;
  std::vector<Tap<Real>> taps_;
};

}  // namespace fastdet::roi
