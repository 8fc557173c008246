// Each class's boxes go into an R-tree, by the upright bounds that two boxes must share to pass the threshold. The
// boxes are then taken best first. One that may suppress searches the tree for the worse boxes that are still
// undecided, and tests a leaf of them a vector at a time. Memory is proportional to the boxes. Threads divide the
// images, and then the classes. Each class is one thread's work, so the result does not depend on their number.
#include "common/cpu.h"

#include "common/box_tree.h"
#include "common/radix_sort.h"
#include "common/rank.h"
#include "common/rotated_vectors.h"
#include "nms/greedy.h"
#include "nms_rotated/nms_rotated.h"

namespace fastdet::rotated {
namespace {

using simd::lanes;
using Tree = BoxTree<float>;

constexpr int kBoxesPerThread = 512;

void sort_ascending(std::span<int> indices, const std::vector<unsigned>& keys) {
  sort_by_key(indices, [&](int i) { return keys[i]; });
}

// Sorts `rows` by label, and returns each label's part. Within a label they keep their order.
std::vector<std::span<const int>> split_by_label(std::span<int> rows, const int64_t* labels) {
  if (labels) sort_by_key(rows, [&](int row) { return static_cast<uint64_t>(labels[row]); });
  std::vector<std::span<const int>> classes;
  for (auto first = rows.begin(), end = first; first != rows.end(); first = end) {
    end = labels ? std::find_if(first, rows.end(), [&](int row) { return labels[row] != labels[*first]; }) : rows.end();
    classes.emplace_back(first, end);
  }
  return classes;
}

// The boxes of an R-tree that have been neither taken nor suppressed: a bit for each child of each node.
class Undecided {
 public:
  Undecided(const Tree& tree, int64_t count) : tree_(tree), children_(tree.size()) {
    for (int level = 0; level <= tree.top(); count = tree.width(level++)) {
      for (int64_t i = 0; i < count; ++i) children_[tree.id(level, i / Tree::kFanOut)] |= 1u << i % Tree::kFanOut;
    }
  }

  bool has(unsigned place) const { return children_[place / Tree::kFanOut] >> place % Tree::kFanOut & 1; }

  void remove(int64_t leaf, uint32_t slots) {
    for (int level = 0; level <= tree_.top(); ++level, leaf >>= Tree::kFanOutBits) {
      if (children_[tree_.id(level, leaf)] &= ~slots) return;
      slots = 1u << (leaf & (Tree::kFanOut - 1));
    }
  }

  // Calls `visit(leaf, slots)` for those that meet `bounds`.
  template <class Visit>
  void search(int level, int64_t node, const Box<float>& bounds, const Visit& visit) const {
    uint32_t slots = children_[tree_.id(level, node)] & tree_.reaching(level, node, bounds, 0);
    if (level == 0) return slots ? visit(node, slots) : void();
    for (; slots; slots &= slots - 1) search(level - 1, node * Tree::kFanOut + std::countr_zero(slots), bounds, visit);
  }

 private:
  const Tree& tree_;
  std::vector<uint32_t> children_;
};

// An order in which neighbours are near each other: columns of about equal numbers, each from top to bottom.
std::vector<int> spatial_order(const std::vector<unsigned>& xs, const std::vector<unsigned>& ys) {
  std::vector<int> order(xs.size());
  std::iota(order.begin(), order.end(), 0);
  if (order.size() <= Tree::kFanOut) return order;
  sort_ascending(order, xs);
  const size_t column = Tree::kFanOut * static_cast<size_t>(std::sqrt(order.size() / Tree::kFanOut) + 1);
  for (size_t first = 0; first < order.size(); first += column) {
    sort_ascending({order.data() + first, std::min(column, order.size() - first)}, ys);
  }
  return order;
}

// Marks the candidates that one class keeps. `rows` are best first.
template <class Overlap, class T = typename Overlap::T>
void suppress_class(const Overlap& overlap, const SuppressParams& params, const RotatedBox<T>* boxes,
                    std::span<const int> rows, char* is_kept) {
  const int count = rows.size();
  std::vector<unsigned> xs(count), ys(count);
  for (int i = 0; i < count; ++i) {
    const RotatedBox<T>& box = boxes[rows[i] / params.per_box];
    xs[i] = ordered_bits<float>(box.x) >> 8, ys[i] = ordered_bits<float>(box.y) >> 8;
  }
  const std::vector<int> order = spatial_order(xs, ys);
  std::vector<unsigned> places(count);
  for (int place = 0; place < count; ++place) places[order[place]] = place;

  std::vector<typename Overlap::Shape> shapes(ceil_div(count, lanes<T>));
  std::vector<Box<float>> bounds(shapes.size() * lanes<T>);
  const T scale = Overlap::scale_for(params.iou_threshold), threshold = params.iou_threshold;
  for (int at = 0; at < count; at += lanes<T>) {
    const auto row_of = [&](int lane) { return rows[order[at + lane]] / params.per_box; };
    shapes[at / lanes<T>] = shape_of(overlap, gather_boxes<T>(boxes, count - at, row_of));
    const auto [x1, y1, x2, y2] = overlap.bounds(shapes[at / lanes<T>], scale);
    for (int i = 0; i < lanes<T>; ++i) bounds[at + i] = {float(x1[i]), float(y1[i]), float(x2[i]), float(y2[i])};
  }
  const Tree tree(count, 0, [&](int64_t place) { return bounds[place]; });
  Undecided undecided(tree, count);

  for (int i = 0, kept = 0; i < count && kept < params.limit; ++i) {
    const unsigned place = places[i];
    if (undecided.has(place)) {
      is_kept[rows[i]] = true, ++kept;
      undecided.remove(place / Tree::kFanOut, 1u << place % Tree::kFanOut);
    } else if (params.rule == Rule::kGreedy) {
      continue;
    }
    const auto own = in_every_lane(shapes[place / lanes<T>], place % lanes<T>);
    undecided.search(tree.top(), 0, bounds[place], [&](int64_t leaf, uint32_t slots) {
      uint32_t suppressed = 0;
      for (int slot = 0; slot < Tree::kFanOut; slot += lanes<T>) {
        if (!(slots >> slot & ((1u << lanes<T>)-1))) continue;
        suppressed |= simd::bits(value_of(overlap, own, shapes[(leaf * Tree::kFanOut + slot) / lanes<T>]) > threshold)
                      << slot;
      }
      undecided.remove(leaf, suppressed & slots);
    });
  }
}

template <class Overlap, class T = typename Overlap::T>
void suppress_image(const Overlap& overlap, const SuppressParams& params, int64_t image) {
  const auto* boxes = static_cast<const RotatedBox<T>*>(params.boxes) + image * (params.count / params.per_box);
  const float* scores = params.scores + image * params.count;
  std::vector<int> ranked;
  for (int row = 0; row < params.count; ++row) {
    if (scores[row] == scores[row] && nan_if_bad<T>(boxes[row / params.per_box]) == 0) ranked.push_back(row);
  }
  suppression::sort_by_score(ranked, scores);
  ranked.resize(std::min<size_t>(ranked.size(), params.best));

  std::vector<int> rows = ranked;
  const std::vector<std::span<const int>> classes = split_by_label(rows, params.labels);
  std::vector<char> is_kept(params.count);
  parallel_tasks(classes.size(), std::clamp<int>(rows.size() / kBoxesPerThread, 1, thread_count()),
                 [&](int64_t i, int) { suppress_class(overlap, params, boxes, classes[i], is_kept.data()); });

  std::erase_if(ranked, [&](int row) { return !is_kept[row]; });
  params.counts[image] = std::min<int64_t>(ranked.size(), params.limit);
  ranked.resize(params.limit, -1);
  std::ranges::copy(ranked, params.keep + image * params.limit);
}

}  // namespace

void run(const SuppressParams& params, Context&) {
  dispatch<VectorLanes>(params.settings, [&](const auto& overlap) {
    parallel_tasks(params.images, thread_count(), [&](int64_t image, int) { suppress_image(overlap, params, image); });
  });
}

int64_t read_count(const int64_t* count, Context&) { return *count; }

}  // namespace fastdet::rotated
