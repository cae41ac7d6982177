// The plan level: policy `published`, under layouts `block` and `pools`. See docs/packing.md.
#pragma once

#include <algorithm>
#include <map>
#include <numeric>

#include "json.h"
#include "refusal.h"

inline int64_t ceil_div(int64_t number, int64_t divisor) { return (number - 1) / divisor + 1; }
inline int64_t round_up(int64_t number, int64_t step) { return ceil_div(number, step) * step; }

// a * b / c, where the product may not fit 64 bits.
inline int64_t scaled(int64_t a, int64_t b, int64_t c) {
  return static_cast<int64_t>(static_cast<__int128>(a) * b / c);
}

inline int64_t dtype_bytes(const Json& dtype) {
  static const std::map<std::string, int64_t> sizes = {
      {"int64", 8}, {"int32", 4}, {"float32", 4},       {"bfloat16", 2},   {"float16", 2},
      {"int8", 1},  {"uint8", 1}, {"float8_e4m3fn", 1}, {"float8_e5m2", 1}};
  return sizes.at(dtype.string());
}

// A state's content does not depend on its block size.
inline int64_t content_bytes(const Json& cache) {
  if (cache["kind"].string() == "state") {
    int64_t total = 0;
    for (const Json& tensor : cache["tensors"].array()) {
      int64_t bytes = dtype_bytes(tensor["dtype"]);
      for (const Json& length : tensor["shape"].array()) bytes *= length.integer();
      total += bytes;
    }
    return total;
  }
  int64_t width = cache["kind"].string() == "kv"
                      ? cache["key_dim"].integer() + cache["value_dim"].integer()
                      : cache["dim"].integer();
  int64_t rows = cache["block_tokens"].integer() / cache["tokens_per_row"].integer();
  return cache["heads"].integer_or(1) * rows *
         cache["row_bytes"].integer_or(width * dtype_bytes(cache["dtype"]));
}

struct Cache {
  std::string name, keep;
  int64_t span;  // 0 unless it keeps a window or a chunk
  int64_t block_tokens, page, stride_align;
  std::map<std::string, std::string> shape;  // the fields that decide which caches stand together

  explicit Cache(const Json& cache)
      : name(cache["name"].string()),
        keep(cache["kind"].string() == "state" ? "state" : cache["keep"].string()),
        span(cache["span"].integer_or(0)),
        block_tokens(cache["block_tokens"].integer()),
        page(cache["page_bytes"].integer_or(
            round_up(content_bytes(cache), cache["page_align"].integer_or(1)))),
        stride_align(cache["stride_align"].integer()) {
    for (const auto& [field, value] : cache.object()) shape[field] = value.dump();
    for (const char* field : {"name", "layer", "draft", "keep", "span"}) shape.erase(field);
  }

  bool shares_table_with(const Cache& other) const {
    return keep == other.keep && span == other.span && block_tokens == other.block_tokens &&
           (keep != "state" || page == other.page);
  }

  int64_t blocks_per_request(const Json& options) const {
    int64_t max_len = options["max_len"].integer(), step = options["step_tokens"].integer();
    if (keep == "all") return ceil_div(max_len, block_tokens);
    if (keep == "window") return ceil_div(std::min(span - 1 + step, max_len), block_tokens) + 1;
    if (keep == "chunk") return ceil_div(std::min(span + step, max_len), block_tokens);
    if (keep == "ring") return 1;
    int64_t snapshots = 1 + options["checkpoint_blocks"].integer();
    return 1 + options["draft_tokens"].integer() +
           (options["prefix_caching"].boolean() ? snapshots : 0);
  }
};

struct Group {
  std::vector<Cache> caches;
  int64_t blocks_per_request = 0;
  int64_t bytes = 0;  // its pages, side by side
  int64_t align = 1;  // what every member's stride must be a multiple of

  // Members of one shape stand together, shapes in order of first appearance.
  void place(int64_t offset, int64_t stride, Json::Object& pages) const {
    std::vector<bool> placed(caches.size());
    for (const Cache& first : caches) {
      for (size_t i = 0; i < caches.size(); ++i) {
        if (placed[i] || caches[i].shape != first.shape) continue;
        Json::Object page{{"offset", offset}, {"stride", stride}, {"bytes", caches[i].page}};
        pages.emplace_back(caches[i].name, page);
        offset += caches[i].page;
        placed[i] = true;
      }
    }
  }

  // Only a group with a pool of its own has the last two fields.
  Json describe(Json block_bytes = {}, Json num_blocks = {}) const {
    Json::Array names;
    for (const Cache& cache : caches) names.push_back(cache.name);
    const Cache& first = caches.front();
    return Json::Object{{"caches", names},
                        {"keep", first.keep},
                        {"span", first.span ? Json(first.span) : Json()},
                        {"block_tokens", first.block_tokens},
                        {"blocks_per_request", blocks_per_request},
                        {"block_bytes", block_bytes},
                        {"num_blocks", num_blocks}};
  }
};

inline std::vector<Group> published_groups(const Json& topology, const Json& options) {
  std::map<std::string, const Json*> by_name;
  for (const Json& cache : topology["caches"].array()) by_name[cache["name"].string()] = &cache;
  std::vector<Group> groups;
  for (const Json& names : topology["groups"].array()) {
    Group& group = groups.emplace_back();
    for (const Json& name : names.array()) {
      const Cache& cache = group.caches.emplace_back(*by_name.at(name.string()));
      if (!cache.shares_table_with(group.caches.front()))
        throw Refusal{"incompatible_pages", cache.name + " cannot share its group's table"};
      group.bytes += cache.page;
      group.align = std::lcm(group.align, cache.stride_align);
    }
    group.blocks_per_request = group.caches.front().blocks_per_request(options);
  }
  return groups;
}

// Layout `block`: all groups overlay one pool, whose block is as wide as the widest.
inline Json in_one_pool(const std::vector<Group>& groups, int64_t memory, int64_t max_len) {
  int64_t widest = 0, align = 1, need = 0;
  for (const Group& group : groups) {
    widest = std::max(widest, group.bytes);
    align = std::lcm(align, group.align);
    need += group.blocks_per_request;
  }
  int64_t block_bytes = round_up(widest, align), num_blocks = memory / block_bytes;
  if (num_blocks - 1 < need) throw Refusal{"out_of_memory", "one request does not fit"};
  Json::Array described;
  Json::Object pages;
  for (const Group& group : groups) {
    described.push_back(group.describe());
    group.place(0, block_bytes, pages);
  }
  double requests = static_cast<double>(num_blocks) / static_cast<double>(need);
  auto capacity = static_cast<int64_t>(requests * static_cast<double>(max_len));
  return Json::Object{{"groups", described},
                      {"block_bytes", block_bytes},
                      {"num_blocks", num_blocks},
                      {"capacity_tokens", capacity},
                      {"pages", pages}};
}

// Layout `pools`: each group has its own block 0, and a share of the rest by its need.
inline Json in_separate_pools(const std::vector<Group>& groups, int64_t memory, int64_t max_len) {
  constexpr int64_t kPoolAlign = 256;
  int64_t spare = memory + kPoolAlign, need = 0;  // the first pool needs no gap before it
  for (const Group& group : groups) {
    spare -= round_up(group.bytes, group.align) + kPoolAlign;
    need += round_up(group.bytes, group.align) * group.blocks_per_request;
  }
  if (spare < need) throw Refusal{"out_of_memory", "one request does not fit"};
  Json::Array described;
  Json::Object pages;
  int64_t start = 0, capacity = INT64_MAX;
  for (const Group& group : groups) {
    int64_t block_bytes = round_up(group.bytes, group.align);
    int64_t num_blocks = 1 + scaled(spare, group.blocks_per_request, need);
    described.push_back(group.describe(block_bytes, num_blocks));
    group.place(start, block_bytes, pages);
    start = round_up(start + num_blocks * block_bytes, kPoolAlign);
    capacity = std::min(capacity, scaled(num_blocks - 1, max_len, group.blocks_per_request));
  }
  return Json::Object{{"groups", described}, {"capacity_tokens", capacity}, {"pages", pages}};
}

inline Json plan(const Json& topology, const Json& options) {
  auto place = options["layout"].string() == "pools" ? in_separate_pools : in_one_pool;
  return place(published_groups(topology, options), options["memory_bytes"].integer(),
               options["max_len"].integer());
}
