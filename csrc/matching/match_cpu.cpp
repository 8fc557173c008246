// Matching of priors to boxes on the CPU. Most priors are far from any box, so each box searches a tree of the priors
// for the few that reach the threshold. A thread owns an image.
#include <optional>
#include <queue>
#include <unordered_map>

#include "common/box_tree.h"
#include "common/cpu.h"
#include "matching/matching.h"

namespace fastdet::matching {
namespace {

template <class T>
class Matcher {
 public:
  Matcher(const Image<T>& image, const BoxTree<T>& priors) : image_(image), priors_(priors) {}

  void match(int prior_count, Force force) {
    std::fill_n(image_.matches, prior_count, image_.classify(0, 0));
    std::vector<Rank<T>> choices(image_.box_count);
    for (int box = 0; box < image_.box_count; ++box) {
      choices[box] = match_by_threshold(box);
      if (!choices[box] && force != Force::kNone) choices[box] = best_prior(box);
    }
    if (force == Force::kBest) force_best(choices);
    if (force == Force::kBipartite) force_bipartite(choices);
  }

 private:
  // Returns the box's best prior, ranked by IoU, if that is among those it changed.
  Rank<T> match_by_threshold(int box) {
    Rank<T> best = 0;
    const T cutoff = image_.negative_iou > 0 ? image_.negative_iou : image_.positive_iou;
    priors_.search(image_.boxes[box], cutoff, [&](int64_t prior, T overlap) {
      int64_t& match = image_.matches[prior];
      if (match < 0 || overlap > iou(image_.priors[prior], image_.boxes[match])) match = image_.classify(overlap, box);
      if (overlap >= image_.min_iou) best = greater(best, make_rank(overlap, prior));
    });
    return best;
  }

  // The box's best prior, ranked by IoU, of those that no stronger claim holds. 0 if there is none.
  Rank<T> best_prior(int box) const {
    Rank<T> best = 0;
    T cutoff = image_.min_iou;
    priors_.search(image_.boxes[box], cutoff, [&](int64_t prior, T overlap) {
      if (best && overlap == cutoff) return;
      if (const auto held = claims_.find(prior); held != claims_.end() && held->second > make_rank(overlap, box))
        return;
      best = make_rank(overlap, prior);
      cutoff = overlap;
    });
    return best;
  }

  void force_best(const std::vector<Rank<T>>& choices) {
    for (int box = 0; box < image_.box_count; ++box) {
      if (!choices[box]) continue;
      priors_.search(image_.boxes[box], score_of<T>(choices[box]),
                     [&](int64_t prior, T) { image_.matches[prior] = box; });
    }
  }

  // Deferred acceptance: a box takes its best prior unless a stronger claim holds it, and evicts a weaker one. Boxes
  // and priors agree on the order of claims, so this ends in the greedy matching, with about one search for each
  // conflict.
  void force_bipartite(const std::vector<Rank<T>>& choices) {
    std::priority_queue<Rank<T>> waiting;  // boxes, ranked by the IoU of their last choice
    for (int box = 0; box < image_.box_count; ++box) {
      if (choices[box]) waiting.push(make_rank(score_of<T>(choices[box]), box));
    }
    while (!waiting.empty()) {
      const int box = index_of(waiting.top());
      waiting.pop();
      const Rank<T> choice = claims_.contains(index_of(choices[box])) ? best_prior(box) : choices[box];
      if (!choice) continue;
      const Rank<T> evicted = std::exchange(claims_[index_of(choice)], make_rank(score_of<T>(choice), box));
      if (evicted) waiting.push(evicted);
      image_.matches[index_of(choice)] = box;
    }
  }

  const Image<T>& image_;
  const BoxTree<T>& priors_;
  std::unordered_map<int, Rank<T>> claims_;  // by prior: the box that holds it, ranked by their IoU
};

template <class T>
void match_batch(const MatchParams& params) {
  const auto tree_of = [&](const Image<T>& image) {
    return BoxTree<T>(params.prior_count, 0, [&](int64_t prior) { return image.priors[prior]; });
  };
  std::optional<BoxTree<T>> shared;
  if (!params.priors_per_image) shared = tree_of(Image<T>(params, 0));
  parallel_tasks(params.images, thread_count(), [&](int64_t number, int) {
    const Image<T> image(params, number);
    std::optional<BoxTree<T>> own;
    Matcher<T>(image, shared ? *shared : own.emplace(tree_of(image))).match(params.prior_count, params.force);
  });
}

}  // namespace

void run(const MatchParams& params, Context&) {
  for (int64_t image = 0; image < params.images; ++image) {
    FASTDET_CHECK(params.counts[image] >= 0 && params.counts[image] <= params.max_boxes,
                  "match_priors: gt_counts must be from 0 to ", params.max_boxes, ", the size of gt_boxes, got ",
                  params.counts[image]);
  }
  dispatch_math(params.dtype, [&]<class T>(T) { match_batch<T>(params); });
}

}  // namespace fastdet::matching
