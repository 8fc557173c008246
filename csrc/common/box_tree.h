// A packed R-tree for the CPU: finds the boxes that may reach a given IoU with a query, without testing the others.
// Leaves hold 16 consecutive boxes and each node above covers 16 nodes, so the tree prunes well when neighbours in the
// given order are neighbours in the image. In any other order it is a vectorised scan.
#pragma once

#include <bit>
#include <vector>

#include "common/box.h"
#include "common/simd.h"

namespace fastdet {

template <class T>
class BoxTree {
 public:
  static constexpr int kFanOutBits = 4, kFanOut = 1 << kFanOutBits;

  // `box_at(position)` gives each of the `count` boxes. `offset` is that of `iou`.
  template <class BoxAt>
  BoxTree(int64_t count, T offset, const BoxAt& box_at) : offset_(offset) {
    int64_t nodes = count;
    do {
      nodes = std::max<int64_t>(ceil_div(nodes, kFanOut), 1);
      first_node_.push_back(first_node_.back() + nodes);
    } while (nodes > 1);
    nodes_.resize(first_node_.back());
    fill(0, count, [&](int64_t position) {
      const Box<T> box = box_at(position);
      return Entry{box, area(box, offset)};
    });
    for (int level = 1; level <= top(); ++level) {
      fill(level, width(level - 1), [&](int64_t child) { return summarise(nodes_[id(level - 1, child)]); });
    }
  }

  // Leaves are level 0. Child `slot` of `node` is number `node × kFanOut + slot` on the level below.
  int top() const { return static_cast<int>(first_node_.size()) - 2; }
  int64_t width(int level) const { return first_node_[level + 1] - first_node_[level]; }
  int64_t id(int level, int64_t node) const { return first_node_[level] + node; }
  int64_t size() const { return first_node_.back(); }

  Box<T> box(int64_t position) const {
    const Node& leaf = nodes_[position >> kFanOutBits];
    const int slot = position & (kFanOut - 1);
    return {leaf.x1[slot], leaf.y1[slot], leaf.x2[slot], leaf.y2[slot]};
  }

  // One bit for each child that may hold a box whose IoU with `query` is positive and at least `min_iou`.
  // A box below a child shares no more with the query than the child's bounds do, and is no smaller than its `area`.
  FASTDET_INLINE uint32_t reaching(int level, int64_t node, const Box<T>& query, T min_iou) const {
    using simd::broadcast, simd::load;
    using V = simd::Vec<T>;
    const Node& children = nodes_[id(level, node)];
    const Box<V> wide{broadcast(query.x1), broadcast(query.y1), broadcast(query.x2), broadcast(query.y2)};
    const T query_area = area(query, offset_);
    const T cutoff = min_iou * T(0.999) - std::numeric_limits<T>::min();  // lowered by more than rounding can move IoU
    uint32_t result = 0;
    for (int i = 0; i < kFanOut; i += simd::lanes<T>) {
      const Box<V> bounds{load(children.x1 + i), load(children.y1 + i), load(children.x2 + i), load(children.y2 + i)};
      const V shared = intersection(bounds, wide, broadcast(offset_));
      const V joint = query_area + greater(load(children.area + i) - shared, V{});
      result |= simd::bits((shared > 0) & (shared >= cutoff * joint)) << i;
    }
    return result;
  }

  // Calls `visit(position, IoU)`, in order of position, for each box whose IoU with `query` is positive and at least
  // `min_iou`. The visitor may raise `min_iou` as it goes.
  template <class Visit>
  void search(const Box<T>& query, const T& min_iou, const Visit& visit) const {
    search_below(top(), 0, query, min_iou, visit);
  }

 private:
  struct Entry {
    Box<T> bounds;
    T area;  // of the smallest box inside
  };

  struct Node {
    Node() {}  // `fill` writes every value, so the vector need not zero them first
    T x1[kFanOut], y1[kFanOut], x2[kFanOut], y2[kFanOut], area[kFanOut];
  };

  static constexpr T kInfinity = std::numeric_limits<T>::infinity();
  static constexpr Entry kNothing{{kInfinity, kInfinity, -kInfinity, -kInfinity}, kInfinity};

  template <class EntryAt>
  void fill(int level, int64_t count, const EntryAt& entry_at) {
    Node* nodes = &nodes_[id(level, 0)];
    const auto place = [nodes](int64_t i, const Entry& entry) {
      Node& node = nodes[i >> kFanOutBits];
      const int slot = i & (kFanOut - 1);
      node.x1[slot] = entry.bounds.x1;
      node.y1[slot] = entry.bounds.y1;
      node.x2[slot] = entry.bounds.x2;
      node.y2[slot] = entry.bounds.y2;
      node.area[slot] = entry.area;
    };
    for (int64_t i = 0; i < count; ++i) place(i, entry_at(i));
    for (int64_t i = count; i < width(level) * kFanOut; ++i) place(i, kNothing);
  }

  static Entry summarise(const Node& node) {
    auto [bounds, smallest] = kNothing;
    for (int i = 0; i < kFanOut; ++i) {
      bounds = {lesser(node.x1[i], bounds.x1), lesser(node.y1[i], bounds.y1), greater(node.x2[i], bounds.x2),
                greater(node.y2[i], bounds.y2)};
      smallest = lesser(node.area[i], smallest);
    }
    return {bounds, smallest};
  }

  template <class Visit>
  void search_below(int level, int64_t node, const Box<T>& query, const T& min_iou, const Visit& visit) const {
    for (uint32_t slots = reaching(level, node, query, min_iou); slots; slots &= slots - 1) {
      const int64_t child = node * kFanOut + std::countr_zero(slots);
      if (level > 0) {
        search_below(level - 1, child, query, min_iou, visit);
      } else if (const T overlap = iou(box(child), query, offset_); overlap > 0 && overlap >= min_iou) {
        visit(child, overlap);
      }
    }
  }

  T offset_;
  std::vector<int64_t> first_node_{0};
  std::vector<Node> nodes_;
};

}  // namespace fastdet
