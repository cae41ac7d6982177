// Distinct types for the numbers that locate a cache, and a container that takes only one of them.
// This header stands alone.
//
// A flat index counts all caches, and a paged slot only the paged ones. Behind a state they differ:
//   multikv: glm-miniature flat(model.layers.3.self_attn.indexer.k_cache) == 4
//   multikv: glm-miniature slot(model.layers.3.self_attn.indexer.k_cache) == 1
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

namespace multikv {

// Made only from an integer, and only by name. It converts to nothing.
template <class Self>
class Ordinal {
 public:
  constexpr Ordinal() = default;
  template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
  constexpr explicit Ordinal(Integer number) : value_(static_cast<std::int64_t>(number)) {}

  constexpr std::int64_t value() const { return value_; }

  friend constexpr bool operator==(Self a, Self b) { return a.value() == b.value(); }
  friend constexpr bool operator!=(Self a, Self b) { return a.value() != b.value(); }
  friend constexpr bool operator<(Self a, Self b) { return a.value() < b.value(); }

 private:
  std::int64_t value_ = 0;
};

// A cache's place among all caches: group after group, each in its own order.
struct FlatIndex : Ordinal<FlatIndex> {
  using Ordinal::Ordinal;
};

// Its place among the paged caches, in flat order.
struct PagedSlot : Ordinal<PagedSlot> {
  using Ordinal::Ordinal;
};

// Its place among the recurrent states, by ascending layer.
struct RecurrentSlot : Ordinal<RecurrentSlot> {
  using Ordinal::Ordinal;
};

// A group of caches that share a block table.
struct GroupId : Ordinal<GroupId> {
  using Ordinal::Ordinal;
};

// Where a cache lives. std::get<PagedSlot> throws for a state.
using Location = std::variant<PagedSlot, RecurrentSlot>;

// A vector whose subscript is a Key, and nothing else. Out of range, it throws std::out_of_range.
template <class Key, class Item>
class Container {
 public:
  Container() = default;
  explicit Container(std::vector<Item> items) : items_(std::move(items)) {}

  decltype(auto) operator[](Key key) { return items_.at(place(key)); }
  decltype(auto) operator[](Key key) const { return items_.at(place(key)); }
  bool contains(Key key) const { return place(key) < items_.size(); }

  // Returns the new item's key.
  Key push_back(Item item) {
    items_.push_back(std::move(item));
    return Key(items_.size() - 1);
  }

  std::vector<Key> keys() const {
    std::vector<Key> all;
    for (std::size_t number = 0; number < items_.size(); ++number) all.emplace_back(number);
    return all;
  }

  std::size_t size() const { return items_.size(); }
  bool empty() const { return items_.empty(); }
  auto begin() { return items_.begin(); }
  auto end() { return items_.end(); }
  auto begin() const { return items_.begin(); }
  auto end() const { return items_.end(); }

 private:
  std::vector<Item> items_;

  // A negative key becomes a huge one, and so is out of range.
  static std::size_t place(Key key) { return static_cast<std::size_t>(key.value()); }
};

}  // namespace multikv
