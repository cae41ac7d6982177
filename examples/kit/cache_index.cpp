#include "cache_index.h"

#include <map>
#include <set>

using multikv::FlatIndex;
using multikv::GroupId;

CacheIndex::CacheIndex(const multikv::Topology& topology, const multikv::Plan& plan) {
  std::map<std::string, int64_t> layers;
  for (const multikv::Cache& cache : topology.caches) layers[cache.name] = cache.layer;

  std::multimap<int64_t, FlatIndex> states;  // by layer, with ties in flat order
  for (size_t group = 0; group < plan.groups.size(); ++group) {
    for (const std::string& name : plan.groups[group].caches) {
      FlatIndex flat = caches_.push_back({name, GroupId(group), layers.at(name), {}});
      if (plan.groups[group].keep == "state") {
        states.emplace(layers.at(name), flat);
      } else {
        caches_[flat].slot = paged_.push_back(flat);
      }
    }
  }
  for (const auto& [layer, flat] : states) caches_[flat].slot = recurrent_.push_back(flat);
}

size_t CacheIndex::num_groups() const {
  std::set<GroupId> groups;
  for (const Cache& cache : caches_) groups.insert(cache.group);
  return groups.size();
}
