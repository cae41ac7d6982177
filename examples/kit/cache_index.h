// Each cache's group and slot.
#pragma once

#include <multikv/index.h>
#include <multikv/plan.h>

#include <string>

class CacheIndex {
 public:
  struct Cache {
    std::string name;
    multikv::GroupId group;
    int64_t layer;
    multikv::Location slot;
  };

  CacheIndex(const multikv::Topology& topology, const multikv::Plan& plan);

  const multikv::Container<multikv::FlatIndex, Cache>& caches() const { return caches_; }

  // Groups of either payload. multikv: qwen-deep num_groups == 3
  size_t num_groups() const;

  // multikv: qwen-deep num_paged == 24, num_recurrent == 36
  size_t num_paged() const { return paged_.size(); }
  size_t num_recurrent() const { return recurrent_.size(); }

 private:
  multikv::Container<multikv::FlatIndex, Cache> caches_;

  // A real engine keeps its buffers in these two.
  multikv::Container<multikv::PagedSlot, multikv::FlatIndex> paged_;
  multikv::Container<multikv::RecurrentSlot, multikv::FlatIndex> recurrent_;
};
