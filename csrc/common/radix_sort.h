// A stable radix sort of indices for the CPU, least significant byte first. It skips the bytes in which all keys agree.
// A few indices are sorted by counting each one's predecessors instead, which vectorises.
#pragma once

#include <algorithm>
#include <memory>
#include <numeric>
#include <span>

namespace fastdet {

// Sorts by ascending `key_of(index)`, an unsigned integer.
template <class KeyOf>
void sort_by_key(std::span<int> indices, const KeyOf& key_of) {
  using Key = decltype(key_of(0));
  constexpr int kFew = 64;
  const int count = static_cast<int>(indices.size());
  if (count <= kFew) {
    Key keys[kFew];
    int unsorted[kFew];
    for (int i = 0; i < count; ++i) keys[i] = key_of(unsorted[i] = indices[i]);
    for (int i = 0; i < count; ++i) {
      int place = 0;
      for (int j = 0; j < count; ++j) place += (keys[j] < keys[i]) | ((keys[j] == keys[i]) & (j < i));
      indices[place] = unsorted[i];
    }
    return;
  }

  Key differing = 0;
  const Key first = key_of(indices[0]);
  for (const int index : indices) differing |= key_of(index) ^ first;
  if (!differing) return;
  struct Item {
    Key key;
    int index;
  };
  const auto buffer = std::make_unique_for_overwrite<Item[]>(2 * indices.size());
  Item *from = buffer.get(), *to = from + count;
  for (int i = 0; i < count; ++i) from[i] = {key_of(indices[i]), indices[i]};
  for (int shift = 0; differing; shift += 8, differing >>= 8) {
    if (!(differing & 255)) continue;
    int starts[256] = {};
    for (int i = 0; i < count; ++i) ++starts[from[i].key >> shift & 255];
    std::exclusive_scan(starts, starts + 256, starts, 0);
    for (int i = 0; i < count; ++i) to[starts[from[i].key >> shift & 255]++] = from[i];
    std::swap(from, to);
  }
  for (int i = 0; i < count; ++i) indices[i] = from[i].index;
}

}  // namespace fastdet
