// NMS on the CPU. For one list, the classes are partitioned among the threads. Hard NMS filters each class in rounds
// (greedy.h), and passes a long class that does not thin out to a tournament tree (tournament.h). Soft-NMS uses the
// tree from the start. The threads' picks are then merged by rank, so the result does not depend on their number.
//
// For a batch, a thread owns an image. It builds a tree of only the best candidates, and starts again with more of them
// until it has enough picks.
#include "common/cpu.h"

#include <mutex>

#include "common/radix_sort.h"
#include "nms/greedy.h"
#include "nms/tournament.h"

namespace fastdet::suppression {
namespace {

constexpr int kBoxesPerThread = 1024;      // 0.05 to 0.3 ms of work
constexpr int kScoresPerThread = 1 << 18;  // about 0.2 ms

// The picks among some `rows` of a list, through one tournament.
template <class T, class S>
std::vector<Rank<S>> pick_by_tree(const ListParams& params, const Rule<T, S>& rule, std::span<const int> rows) {
  std::vector<Candidate<T, S>> candidates(rows.size());
  std::ranges::transform(rows, candidates.begin(), [&](int row) {
    return Candidate<T, S>{static_cast<const Box<T>*>(params.boxes)[row],
                           make_rank(static_cast<const S*>(params.scores)[row], row),
                           params.labels ? params.labels[row] : 0};
  });
  return suppress(candidates, rule, params.limit);
}

// The same for hard NMS, a class at a time. `rows` ascend.
template <class T, class S>
std::vector<Rank<S>> pick_by_filter(const ListParams& params, const Rule<T, S>& rule, std::vector<int> rows) {
  const auto* scores = static_cast<const S*>(params.scores);
  GreedyFilter<T, S> filter(static_cast<const Box<T>*>(params.boxes), scores, rule.iou_threshold);
  std::vector<int> kept;
  kept.reserve(rows.size());
  if (params.labels) sort_by_key(rows, [&](int row) { return static_cast<uint64_t>(params.labels[row]); });
  for (auto first = rows.begin(), end = first; first != rows.end(); first = end) {
    const auto is_other = [&](int row) { return params.labels[row] != params.labels[*first]; };
    end = params.labels ? std::find_if(first, rows.end(), is_other) : rows.end();
    const std::span<int> undecided = filter.run({first, end}, kept);
    for (const Rank<S> rank : pick_by_tree(params, rule, undecided)) kept.push_back(index_of(rank));
  }
  if (params.labels) {
    sort_by_key(kept, [](int row) { return static_cast<unsigned>(row); });
    sort_by_score(kept, scores);
  }
  std::vector<Rank<S>> picks(kept.size());
  std::ranges::transform(kept, picks.begin(), [&](int row) { return make_rank(scores[row], row); });
  return picks;
}

// With no branch to mispredict, unlike `std::erase_if`.
template <class Test>
void keep_if(std::vector<int>& rows, const Test& test) {
  size_t count = 0;
  for (const int row : rows) rows[count] = row, count += test(row);
  rows.resize(count);
}

// The rows that the rule admits, in one partition of the classes.
template <class T, class S>
std::vector<int> admitted_rows(const ListParams& params, const Rule<T, S>& rule, int partition, int partitions) {
  const auto* boxes = static_cast<const T*>(params.boxes);
  const auto* scores = static_cast<const S*>(params.scores);
  // Nearly every list is admitted whole, which a vectorised pass finds out.
  int refused = 0;
  for (int i = 0; i < 4 * params.count; ++i) refused |= boxes[i] * 0 != 0;
  for (int i = 0; i < params.count; ++i) refused |= !(scores[i] >= rule.min_score);
  std::vector<int> rows(params.count);
  std::iota(rows.begin(), rows.end(), 0);
  if (partitions > 1) {
    keep_if(rows,
            [&](int row) { return static_cast<uint32_t>(params.labels[row]) % partitions == uint32_t(partition); });
  }
  if (refused)
    keep_if(rows, [&](int row) { return rule.admits(static_cast<const Box<T>*>(params.boxes)[row], scores[row]); });
  return rows;
}

template <class T, class S>
int64_t suppress_list(const ListParams& params, const Rule<T, S>& rule) {
  const int partitions = params.labels ? std::clamp(params.count / kBoxesPerThread, 1, thread_count()) : 1;
  const bool filters = rule.method == Method::kHard && !rule.affects_disjoint_boxes();
  std::vector<std::vector<Rank<S>>> picks(partitions);
  parallel_tasks(partitions, partitions, [&](int64_t partition, int) {
    std::vector<int> rows = admitted_rows(params, rule, partition, partitions);
    picks[partition] = filters ? pick_by_filter(params, rule, std::move(rows)) : pick_by_tree(params, rule, rows);
    std::ranges::reverse(picks[partition]);
  });

  // Classes do not affect each other, so the next pick of the whole list is the best of the partitions' next picks.
  const auto next = [](const std::vector<Rank<S>>& partition) { return partition.empty() ? 0 : partition.back(); };
  for (int kept = 0;; ++kept) {
    std::vector<Rank<S>>& partition = *std::ranges::max_element(picks, {}, next);
    if (partition.empty() || kept == params.limit) return kept;
    params.keep[kept] = index_of(partition.back());
    if (params.kept_scores) static_cast<S*>(params.kept_scores)[kept] = score_of<S>(partition.back());
    partition.pop_back();
  }
}

// Cuts `ranks` down to its best `count`, with the worst of those last.
template <class R>
void keep_best(std::vector<R>& ranks, size_t count) {
  if (ranks.size() < count) return;
  std::nth_element(ranks.begin(), ranks.begin() + (count - 1), ranks.end(), std::greater<>());
  ranks.resize(count);
}

// An image's candidates, taken best first in batches, so that the rest are never stored or sorted.
template <class T, class S>
class Shortlist {
 public:
  Shortlist(const Image<T, S>& image, const Rule<T, S>& rule)
      : image_(image), rule_(rule), capacity_(image.params.classes, image.params.top_k) {}

  std::vector<Candidate<T, S>> candidates;
  Rank<S> floor = ~Rank<S>{0};  // every candidate that is not listed ranks below this, which is 1 once all are

  void extend(size_t count) {
    const BatchParams& params = image_.params;
    std::vector<Rank<S>> ranks;
    std::mutex mutex;
    parallel_for(params.rows, ceil_div(kScoresPerThread, std::max(params.classes, 1)), [&](int64_t begin, int64_t end) {
      const std::vector<Rank<S>> found = scan(begin, end, count);
      const std::lock_guard lock(mutex);
      ranks.insert(ranks.end(), found.begin(), found.end());
    });
    keep_best(ranks, count);
    floor = ranks.size() == count ? ranks.back() : 1;
    const bool may_overflow = params.top_k < params.rows && candidates.size() + ranks.size() > size_t(params.top_k);
    if (may_overflow) std::ranges::sort(ranks, std::greater<>());
    for (const Rank<S> rank : ranks) {
      const int row = index_of(rank) / params.classes, label = index_of(rank) % params.classes;
      if (capacity_[label] == 0) continue;
      --capacity_[label];
      candidates.push_back({image_.box(row, label), rank, params.class_agnostic ? 0 : label});
    }
  }

 private:
  // At least the best `count` candidates below `floor` in these rows. The cutoff rises as better ones turn up.
  std::vector<Rank<S>> scan(int begin, int end, size_t count) const {
    const BatchParams& params = image_.params;
    const int classes = params.classes, vectorised = params.class_stride == 1 ? classes - classes % simd::lanes<S> : 0;
    std::vector<Rank<S>> ranks;
    S cutoff = static_cast<S>(params.score_threshold);  // a later score that only equals the cutoff has a worse index
    const auto offer = [&](int row, int label, S score) {
      const Rank<S> rank = make_rank(score, row * classes + label);
      if (rank >= floor || capacity_[label] == 0 || !rule_.admits(image_.box(row, label), score)) return;
      ranks.push_back(rank);
      if (ranks.size() < 2 * count) return;
      keep_best(ranks, count);
      cutoff = score_of<S>(ranks.back());
    };
    for (int row = begin; row < end; ++row) {
      const S* scores = image_.scores(row);
      for (int first = 0; first < vectorised; first += simd::lanes<S>) {
        for (uint32_t passed = simd::bits(simd::load(scores + first) > cutoff); passed; passed &= passed - 1) {
          const int label = first + std::countr_zero(passed);
          offer(row, label, scores[label]);
        }
      }
      for (int label = vectorised; label < classes; ++label) {
        if (const S score = scores[label * params.class_stride]; score > cutoff) offer(row, label, score);
      }
    }
    return ranks;
  }

  Image<T, S> image_;
  Rule<T, S> rule_;
  std::vector<int> capacity_;  // how many more candidates each class may list
};

// Scores never rise, so a pick that outranks every unlisted candidate is a pick of the whole image.
template <class T, class S>
void suppress_image(const Image<T, S>& image, const Rule<T, S>& rule) {
  const size_t limit = image.params.max_detections;
  Shortlist<T, S> shortlist(image, rule);
  std::vector<Rank<S>> picks;
  for (size_t count = 1024 + 4 * limit; picks.size() < limit && shortlist.floor > 1; count *= 4) {
    shortlist.extend(count);
    picks = suppress(shortlist.candidates, rule, limit, shortlist.floor);
  }
  for (size_t slot = 0; slot < limit; ++slot) image.write(slot, slot < picks.size() ? picks[slot] : 0);
  image.params.counts[image.number] = picks.size();
}

}  // namespace

int64_t run(const ListParams& params, Context&) {
  int64_t kept = 0;
  dispatch_rule(params.settings, [&](const auto& rule) { kept = suppress_list(params, rule); });
  return kept;
}

void run(const BatchParams& params, Context&) {
  dispatch_rule(params.settings, [&]<class T, class S>(const Rule<T, S>& rule) {
    parallel_tasks(params.images, thread_count(),
                   [&](int64_t image, int) { suppress_image(Image<T, S>{params, image}, rule); });
  });
}

}  // namespace fastdet::suppression
