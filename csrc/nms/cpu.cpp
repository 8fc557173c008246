// A list goes through one tournament, or one for each thread's share of its classes.
// An image of a batch goes through one with only its best candidates, and again with more until it has enough picks.
#include "common/cpu.h"

#include <mutex>

#include "nms/tournament.h"

namespace fastdet::suppression {
namespace {

constexpr int kBoxesPerThread = 1024;      // about 0.2 ms of work
constexpr int kScoresPerThread = 1 << 18;  // likewise

template <class T, class S>
int64_t suppress_list(const ListParams& params, const Rule<T, S>& rule) {
  const auto* boxes = static_cast<const Box<T>*>(params.boxes);
  const auto* scores = static_cast<const S*>(params.scores);
  const int shares = params.labels ? std::clamp(params.count / kBoxesPerThread, 1, thread_count()) : 1;
  std::vector<std::vector<Rank<S>>> picks(shares);
  parallel_tasks(shares, shares, [&](int64_t share, int) {
    std::vector<Candidate<T, S>> candidates;
    candidates.reserve(params.count / shares);
    for (int i = 0; i < params.count; ++i) {
      const int64_t label = params.labels ? params.labels[i] : 0;
      if (shares > 1 && static_cast<uint32_t>(label) % shares != share) continue;
      if (rule.admits(boxes[i], scores[i])) candidates.push_back({boxes[i], make_rank(scores[i], i), label});
    }
    picks[share] = suppress(candidates, rule, params.limit);
    std::ranges::reverse(picks[share]);
  });

  // Classes do not meet, so the next pick of the whole list is the best of each share's next.
  const auto next = [](const std::vector<Rank<S>>& share) { return share.empty() ? 0 : share.back(); };
  for (int kept = 0;; ++kept) {
    std::vector<Rank<S>>& share = *std::ranges::max_element(picks, {}, next);
    if (share.empty() || kept == params.limit) return kept;
    params.keep[kept] = index_of(share.back());
    if (params.kept_scores) static_cast<S*>(params.kept_scores)[kept] = score_of<S>(share.back());
    share.pop_back();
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
      : image_(image), rule_(rule), room_(image.params.classes, image.params.top_k) {}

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
      if (room_[label] == 0) continue;
      --room_[label];
      candidates.push_back({image_.box(row, label), rank, params.class_agnostic ? 0 : label});
    }
  }

 private:
  // At least the best `count` candidates below `floor` in these rows. The bar rises as better ones turn up.
  std::vector<Rank<S>> scan(int begin, int end, size_t count) const {
    const BatchParams& params = image_.params;
    const int classes = params.classes, vectorised = params.class_stride == 1 ? classes - classes % simd::lanes<S> : 0;
    std::vector<Rank<S>> ranks;
    S bar = static_cast<S>(params.score_threshold);  // a later score that only equals the bar has a worse index
    const auto offer = [&](int row, int label, S score) {
      const Rank<S> rank = make_rank(score, row * classes + label);
      if (rank >= floor || room_[label] == 0 || !rule_.admits(image_.box(row, label), score)) return;
      ranks.push_back(rank);
      if (ranks.size() < 2 * count) return;
      keep_best(ranks, count);
      bar = score_of<S>(ranks.back());
    };
    for (int row = begin; row < end; ++row) {
      const S* scores = image_.scores(row);
      for (int first = 0; first < vectorised; first += simd::lanes<S>) {
        for (uint32_t passed = simd::bits(simd::load(scores + first) > bar); passed; passed &= passed - 1) {
          const int label = first + std::countr_zero(passed);
          offer(row, label, scores[label]);
        }
      }
      for (int label = vectorised; label < classes; ++label) {
        if (const S score = scores[label * params.class_stride]; score > bar) offer(row, label, score);
      }
    }
    return ranks;
  }

  Image<T, S> image_;
  Rule<T, S> rule_;
  std::vector<int> room_;  // how many more candidates each class may list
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
