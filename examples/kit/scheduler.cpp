#include "scheduler.h"

#include <algorithm>
#include <numeric>

namespace trace = multikv::trace;

namespace {

Tokens slice(const Tokens& tokens, size_t start, size_t end) {
  return {tokens.data() + start, tokens.data() + end};
}

}  // namespace

Scheduler::Scheduler(const multikv::Plan& plan, const multikv::Options& options,
                     size_t max_requests, trace::Log log)
    : caching_(options.prefix_caching),
      step_tokens_(static_cast<size_t>(options.step_tokens)),
      max_requests_(max_requests),
      log_(std::move(log)) {
  trace::Header header;
  if (plan.num_blocks) pools_.emplace_back(*plan.num_blocks);
  for (const multikv::Group& planned : plan.groups) {
    if (planned.num_blocks) pools_.emplace_back(*planned.num_blocks);
    Group group{planned.keep == "state", static_cast<size_t>(planned.block_tokens),
                planned.num_blocks ? pools_.size() - 1 : 0};
    groups_.push_back(group);
    unit_ = std::lcm(unit_, group.block_tokens);
    snapshots_ |= caching_ && group.is_state;
    header.groups.push_back({planned.keep, group.block_tokens, group.pool});
  }
  for (const BlockPool& pool : pools_) header.pools.push_back({pool.size(), {0}});
  if (caching_) header.reuse = trace::Reuse{unit_, /*promised=*/true};
  log_(header);
}

void Scheduler::submit(Request request) {
  log_(trace::Request{request.name, request.tokens, request.salt});
  request.tables.resize(groups_.size());
  waiting_.push_back(std::move(request));
}

void Scheduler::abort(const std::string& name) {
  for (std::deque<Request>* queue : {&waiting_, &running_}) {
    auto found = std::find_if(queue->begin(), queue->end(),
                              [&](const Request& request) { return request.name == name; });
    if (found == queue->end()) continue;
    finish(*found, "aborted");
    queue->erase(found);
  }
}

// The running requests go first. Nobody is admitted in a step that has preempted.
void Scheduler::step() {
  std::vector<size_t> ends;  // of each chunk, in the order of running_
  trace::Step pass;
  bool preempted = false;
  for (size_t budget = step_tokens_; budget > 0;) {
    if (ends.size() == running_.size()) {
      if (preempted || waiting_.empty() || running_.size() == max_requests_) break;
      if (!admit(waiting_.front(), budget)) break;
      running_.push_back(std::move(waiting_.front()));
      waiting_.pop_front();
    }
    Request& request = running_[ends.size()];
    size_t end = chunk_end(request, budget);
    if (grow(request, end)) {
      budget -= end - request.computed;
      ends.push_back(end);
      pass.chunks.push_back(describe(request, end));
    } else {
      preempt_youngest();
      preempted = true;
    }
  }
  if (!ends.empty()) log_(pass);  // the model runs here

  auto request = running_.begin();
  for (size_t end : ends) {
    size_t start = std::exchange(request->computed, end);
    if (caching_) cache(*request, start);
    request = sample(*request) ? request + 1 : running_.erase(request);
  }
  trace::Free counts;
  for (const BlockPool& pool : pools_) counts.blocks.push_back(pool.num_free());
  log_(counts);
}

Key Scheduler::key(const Request& request, size_t group, size_t length) const {
  return {group, request.salt, slice(request.tokens, 0, length)};
}

// A slot holds only the state after its chunk, so a chunk stops wherever a snapshot is due.
size_t Scheduler::chunk_end(const Request& request, size_t budget) const {
  size_t end = std::min(request.tokens.size(), request.computed + budget);
  return snapshots_ ? std::min(end, (request.computed / unit_ + 1) * unit_) : end;
}

// Starts on the longest hit that leaves a token to compute, if the first chunk fits.
bool Scheduler::admit(Request& request, size_t budget) {
  size_t hit = caching_ ? (request.tokens.size() - 1) / unit_ * unit_ : 0;
  while (hit > 0 && !hold_prefix(request, hit)) hit -= unit_;
  request.computed = hit;

  // A snapshot is shared, so the request gets a copy of it in a slot of its own.
  bool fits = true;
  for (size_t group = 0; group < groups_.size() && hit > 0 && fits; ++group) {
    if (!groups_[group].is_state) continue;
    fits = pool_of(group).num_free() > 0;
    if (!fits) break;
    size_t snapshot = std::exchange(request.tables[group][0], pool_of(group).take());
    log_(trace::Copy{snapshot, request.tables[group][0], groups_[group].pool});
    pool_of(group).release(snapshot);
  }
  if (fits && grow(request, chunk_end(request, budget))) return true;
  release(request);
  return false;
}

// A hit needs every block before it, and of states the one at its end.
bool Scheduler::hold_prefix(Request& request, size_t length) {
  std::vector<std::vector<size_t>> tables(groups_.size());
  for (size_t group = 0; group < groups_.size(); ++group) {
    size_t size = groups_[group].block_tokens;
    for (size_t end = groups_[group].is_state ? length : size; end <= length; end += size) {
      tables[group].push_back(pool_of(group).find(key(request, group, end)));
      if (tables[group].back() == 0) return false;
    }
  }
  for (size_t group = 0; group < groups_.size(); ++group)
    for (size_t block : tables[group]) pool_of(group).hold(block);
  request.tables = tables;
  return true;
}

// Takes the blocks for `end` tokens, or none of them.
bool Scheduler::grow(Request& request, size_t end) {
  std::vector<size_t> lacking, wanted(pools_.size());
  for (size_t group = 0; group < groups_.size(); ++group) {
    size_t columns = groups_[group].is_state ? 1 : (end - 1) / groups_[group].block_tokens + 1;
    lacking.push_back(columns - request.tables[group].size());
    wanted[groups_[group].pool] += lacking[group];
    if (wanted[groups_[group].pool] > pool_of(group).num_free()) return false;
  }
  for (size_t group = 0; group < groups_.size(); ++group)
    for (size_t n = 0; n < lacking[group]; ++n)
      request.tables[group].push_back(pool_of(group).take());
  return true;
}

// The last blocks go first, so that they are evicted first.
void Scheduler::release(Request& request) {
  for (size_t group = 0; group < groups_.size(); ++group) {
    for (auto& table = request.tables[group]; !table.empty(); table.pop_back())
      pool_of(group).release(table.back());
  }
}

void Scheduler::preempt_youngest() {
  release(running_.back());
  log_(trace::Release{running_.back().name});
  waiting_.push_front(std::move(running_.back()));
  running_.pop_back();
}

trace::Chunk Scheduler::describe(const Request& request, size_t end) const {
  trace::Chunk chunk{request.name, request.computed, slice(request.tokens, request.computed, end),
                     request.tables};
  for (size_t group = 0; group < groups_.size(); ++group)
    if (groups_[group].is_state) chunk.in_place(group, request.tables[group][0]);
  return chunk;
}

// Registers the blocks that the last chunk filled. A state is copied, if a slot is free for it.
void Scheduler::cache(Request& request, size_t start) {
  for (size_t group = 0; group < groups_.size(); ++group) {
    BlockPool& pool = pool_of(group);
    size_t size = groups_[group].block_tokens, end = request.computed;
    if (!groups_[group].is_state) {
      for (size_t column = start / size; column < end / size; ++column)
        pool.cache(request.tables[group][column], key(request, group, (column + 1) * size));
    } else if (end % unit_ == 0 && pool.num_free() > 0 && !pool.find(key(request, group, end))) {
      size_t snapshot = pool.take();
      log_(trace::Copy{request.tables[group][0], snapshot, groups_[group].pool, /*late=*/true});
      pool.cache(snapshot, key(request, group, end));
      pool.release(snapshot);
    }
  }
}

// Returns whether the request goes on.
bool Scheduler::sample(Request& request) {
  if (request.computed < request.tokens.size()) return true;
  int64_t token = request.sample(request.output.size());
  request.tokens.push_back(token);
  request.output.push_back(token);
  if (token != request.stop && request.output.size() < request.max_output) return true;
  finish(request, "finished");
  return false;
}

void Scheduler::finish(Request& request, const std::string& reason) {
  release(request);
  log_(trace::End{request.name, reason, request.output});
}
