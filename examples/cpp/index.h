// The index level: from a cache's name to its group, payload and slot.
#pragma once

#include <algorithm>
#include <optional>
#include <set>
#include <unordered_map>

#include "json.h"

// Distinct types, so that the compiler refuses one in the place of another.
enum class FlatIndex : int64_t {};
enum class GroupId : int64_t {};
enum class Payload { kPaged, kRecurrent };

struct Location {
  Payload payload;
  int64_t slot;  // in the container of that payload, so it is not the flat index
};

class MultiKvCacheIndex {
 public:
  MultiKvCacheIndex(const Json& topology, const Json& plan) {
    std::unordered_map<std::string, const Json*> caches;
    for (const Json& cache : topology["caches"].array()) caches[cache["name"].string()] = &cache;
    for (const Json& group : plan["groups"].array()) {
      for (const Json& name : group["caches"].array())
        add(*caches.at(name.string()), GroupId{num_published_groups_});
      ++num_published_groups_;
    }
    // Paged slots follow flat order. Recurrent slots follow the layers, with ties in flat order.
    std::stable_sort(recurrent_.begin(), recurrent_.end(),
                     [&](FlatIndex a, FlatIndex b) { return layer_at(a) < layer_at(b); });
    for (const auto* container : {&paged_, &recurrent_}) {
      int64_t slot = 0;
      for (FlatIndex flat : *container) slots_[place(flat)] = slot++;
    }
    if (!topology["borrows"].is_null())
      for (const auto& [borrower, owner] : topology["borrows"].object())
        by_name_[borrower] = by_name_.at(owner.string());
  }

  // Caches of both payloads. A name that borrows a cache is not one.
  int64_t size() const { return count(names_); }
  int64_t num_paged() const { return count(paged_); }
  int64_t num_recurrent() const { return count(recurrent_); }

  // Distinct group ids over every cache. A group of states counts.
  // multikv: glm-miniature num_groups == 3
  int64_t num_groups() const { return count(std::set<GroupId>(groups_.begin(), groups_.end())); }

  // Distinct group ids over the paged caches only.
  // multikv: glm-miniature num_paged_groups == 2
  int64_t num_paged_groups() const {
    std::set<GroupId> groups;
    for (FlatIndex flat : paged_) groups.insert(group_at(flat));
    return count(groups);
  }

  // Groups in the plan, with or without a member.
  int64_t num_published_groups() const { return num_published_groups_; }

  // A borrower's name gives its owner's flat index.
  std::optional<FlatIndex> find(const std::string& name) const {
    auto found = by_name_.find(name);
    return found == by_name_.end() ? std::nullopt : std::optional(found->second);
  }

  // The accessors by flat index throw std::out_of_range unless `contains` holds.
  bool contains(FlatIndex flat) const { return place(flat) < names_.size(); }
  const std::string& name_at(FlatIndex flat) const { return names_.at(place(flat)); }
  GroupId group_at(FlatIndex flat) const { return groups_.at(place(flat)); }
  int64_t layer_at(FlatIndex flat) const { return layers_.at(place(flat)); }
  Location payload_at(FlatIndex flat) const {
    return {payloads_.at(place(flat)), slots_.at(place(flat))};
  }

  // Block tables belong to groups, not to caches. There are none before the first step.
  void attach(Json::Array tables) { tables_ = std::move(tables); }
  int64_t num_group_block_tables() const { return count(tables_); }
  const Json* block_table_for_group(GroupId group) const {
    auto number = static_cast<size_t>(group);
    return number < tables_.size() ? &tables_[number] : nullptr;
  }

 private:
  // Parallel vectors by flat index: group after group, each in its own order.
  std::vector<std::string> names_;
  std::vector<GroupId> groups_;
  std::vector<int64_t> layers_;
  std::vector<Payload> payloads_;
  std::vector<int64_t> slots_;

  // The two payload containers, by slot. A real engine keeps its buffers in them.
  std::vector<FlatIndex> paged_, recurrent_;

  std::unordered_map<std::string, FlatIndex> by_name_;
  int64_t num_published_groups_ = 0;
  Json::Array tables_;

  void add(const Json& cache, GroupId group) {
    FlatIndex flat{size()};
    bool is_state = cache["kind"].string() == "state";
    names_.push_back(cache["name"].string());
    groups_.push_back(group);
    layers_.push_back(cache["layer"].integer());
    payloads_.push_back(is_state ? Payload::kRecurrent : Payload::kPaged);
    slots_.emplace_back();
    (is_state ? recurrent_ : paged_).push_back(flat);
    by_name_[names_.back()] = flat;
  }

  // A negative index becomes a huge one, and so is out of range.
  static size_t place(FlatIndex flat) { return static_cast<size_t>(flat); }

  template <class Items>
  static int64_t count(const Items& items) {
    return static_cast<int64_t>(items.size());
  }
};
