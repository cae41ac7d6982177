// First come, first served, with chunked prefill, prefix caching and preemption.
//
// Attention groups share one pool of blocks. A group of recurrent states has a pool of slots: each
// running request updates one in place, and the others keep snapshots for prefix hits.
#pragma once

#include <multikv/plan.h>
#include <multikv/trace.h>

#include <deque>
#include <functional>

#include "block_pool.h"

struct Request {
  std::string name;
  Tokens tokens;  // the prompt, and then what was sampled
  size_t max_output;
  std::function<int64_t(size_t)> sample;  // stands for the model: the nth token of the output
  std::optional<int64_t> stop{};
  std::optional<std::string> salt{};

  Tokens output{};
  size_t computed = 0;
  std::vector<std::vector<size_t>> tables{};  // [group][column]; for states, the one slot
};

class Scheduler {
 public:
  Scheduler(const multikv::Plan& plan, const multikv::Options& options, size_t max_requests,
            multikv::trace::Log log);

  void submit(Request request);
  void abort(const std::string& name);
  void step();
  bool idle() const { return waiting_.empty() && running_.empty(); }

 private:
  struct Group {
    bool is_state;
    size_t block_tokens, pool;
  };

  std::vector<Group> groups_;
  std::vector<BlockPool> pools_;
  size_t unit_ = 1;  // a prefix hit is a multiple of every group's block size
  bool caching_, snapshots_ = false;
  size_t step_tokens_, max_requests_;
  multikv::trace::Log log_;
  std::deque<Request> waiting_, running_;

  BlockPool& pool_of(size_t group) { return pools_[groups_[group].pool]; }
  Key key(const Request& request, size_t group, size_t length) const;
  size_t chunk_end(const Request& request, size_t budget) const;

  bool admit(Request& request, size_t budget);
  bool hold_prefix(Request& request, size_t length);
  bool grow(Request& request, size_t end);
  void release(Request& request);
  void preempt_youngest();

  multikv::trace::Chunk describe(const Request& request, size_t end) const;
  void cache(Request& request, size_t start);
  bool sample(Request& request);
  void finish(Request& request, const std::string& reason);
};
