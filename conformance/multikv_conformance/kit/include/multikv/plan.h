// A model's caches, and their packing. docs/formats.md explains each field.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "fields.h"

namespace multikv {

struct RowPart {
  std::int64_t dim = 0;
  std::string dtype;
  std::optional<std::int64_t> scale_group;
  std::string scale = "float32";
  MULTIKV_FIELDS(dim, dtype, scale_group, scale)
};

struct StateTensor {
  std::vector<std::int64_t> shape;
  std::string dtype;
  bool transposed = false;
  MULTIKV_FIELDS(shape, dtype, transposed)
};

// A field that its kind lacks keeps the value that it has here.
struct Cache {
  std::string name;
  std::string kind;  // kv, latent or state
  std::int64_t layer = 0, block_tokens = 0, stride_align = 1;
  std::optional<std::int64_t> page_bytes;
  bool draft = false;

  // Paged: kv and latent.
  std::string dtype, keep;
  std::optional<std::int64_t> span, row_bytes;
  std::int64_t tokens_per_row = 1;
  std::vector<RowPart> parts;
  bool scales_last = false, replicated = false;

  std::int64_t heads = 1, key_dim = 0, value_dim = 0;  // kv
  bool head_major = false;                             // kv
  std::int64_t dim = 0, page_align = 1;                // latent
  std::vector<StateTensor> tensors;                    // state

  MULTIKV_FIELDS(name, kind, layer, block_tokens, stride_align, page_bytes, draft, dtype, keep,
                 span, row_bytes, tokens_per_row, parts, scales_last, replicated, heads, key_dim,
                 value_dim, head_major, dim, page_align, tensors)
};

struct Topology {
  std::string name;
  std::vector<Cache> caches;
  std::vector<std::vector<std::string>> groups;  // those that the model publishes, if any
  std::map<std::string, std::string> borrows;    // only for the feature `borrows`
  MULTIKV_FIELDS(name, caches, groups, borrows)
};

struct Pipeline {
  std::vector<std::int64_t> layers;        // how many each stage has
  std::int64_t stage = 0;                  // the one whose plan is wanted
  std::vector<std::int64_t> memory_bytes;  // of each stage, or empty for the options'
  MULTIKV_FIELDS(layers, stage, memory_bytes)
};

struct Options {
  std::string policy, layout;
  std::int64_t memory_bytes = 0, max_len = 0, step_tokens = 0;
  bool prefix_caching = false;
  std::int64_t draft_tokens = 0, checkpoint_blocks = 0;
  bool hybrid = true;
  std::optional<std::int64_t> max_groups;
  std::optional<Pipeline> pipeline;  // this and the next come only with a declared parallelism
  std::int64_t dcp_size = 1;
  MULTIKV_FIELDS(policy, layout, memory_bytes, max_len, step_tokens, prefix_caching, draft_tokens,
                 checkpoint_blocks, hybrid, max_groups, pipeline, dcp_size)
};

// Caches that share a block table.
struct Group {
  std::vector<std::string> caches;
  std::string keep;  // all, window, chunk, ring or state
  std::int64_t block_tokens = 0, blocks_per_request = 0;
  std::optional<std::int64_t> span{};
  std::optional<std::int64_t> block_bytes{}, num_blocks{};  // only with a pool of its own
  std::optional<std::int64_t> shards{};                     // only with a dcp_size above 1
  MULTIKV_FIELDS(caches, keep, block_tokens, blocks_per_request, span, block_bytes, num_blocks,
                 shards)
};

// Block b of a cache is the `bytes` bytes at `offset + b * stride`.
struct Page {
  std::int64_t offset = 0, stride = 0, bytes = 0;
  MULTIKV_FIELDS(offset, stride, bytes)
};

struct Plan {
  std::vector<Group> groups;
  std::map<std::string, Page> pages;
  std::int64_t capacity_tokens = 0;
  std::optional<std::int64_t> block_bytes{}, num_blocks{};  // of the shared pool, if there is one
  MULTIKV_FIELDS(groups, pages, capacity_tokens, block_bytes, num_blocks)
};

}  // namespace multikv
