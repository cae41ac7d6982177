// Blocks with reference counts, and the prefix cache over them. Block 0 is never handed out.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

using Tokens = std::vector<int64_t>;

// What a cached block holds: a group's data at the end of these tokens, under this salt.
// A real engine keeps a hash of it.
using Key = std::tuple<size_t, std::optional<std::string>, Tokens>;

class BlockPool {
 public:
  explicit BlockPool(size_t blocks) : blocks_(blocks) {}

  size_t size() const { return blocks_; }
  size_t num_free() const { return blocks_ - 1 - holders_.size(); }

  // Requires a free block. It evicts only when no other is left, the least recently used first.
  size_t take() {
    if (empty_.empty() && unused_ < blocks_) empty_.push_back(unused_++);
    std::list<size_t>& source = empty_.empty() ? evictable_ : empty_;
    size_t block = source.front();
    source.pop_front();
    if (auto key = keys_.extract(block)) cached_.erase(key.mapped());
    holders_[block] = 1;
    return block;
  }

  void hold(size_t block) {
    if (holders_[block]++ == 0) evictable_.remove(block);
  }

  void release(size_t block) {
    if (--holders_.at(block) > 0) return;
    holders_.erase(block);
    (keys_.count(block) ? evictable_ : empty_).push_back(block);
  }

  // The first block under a key stays.
  void cache(size_t block, const Key& key) {
    if (cached_.emplace(key, block).second) keys_[block] = key;
  }

  // 0 for a miss.
  size_t find(const Key& key) const {
    auto found = cached_.find(key);
    return found == cached_.end() ? 0 : found->second;
  }

 private:
  size_t blocks_, unused_ = 1;
  std::map<size_t, int> holders_;
  std::list<size_t> empty_, evictable_;
  std::map<Key, size_t> cached_;
  std::map<size_t, Key> keys_;
};
