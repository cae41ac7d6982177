// What an engine gives the suite. docs/protocol.md has the rules; main.h runs it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "index.h"
#include "json.h"
#include "plan.h"
#include "trace.h"

namespace multikv {

// Throw it to answer with one of the protocol's errors, such as `pool_full` or `unsupported`.
struct Refusal : std::runtime_error {
  std::string code;
  Refusal(std::string error, const std::string& message)
      : std::runtime_error(message), code(std::move(error)) {}
};

// The index level.

struct Entry {
  std::string name;
  GroupId group;
  Int layer;
  Location slot;
};

// Take each count from your own code. One that it lacks stays empty, and needs its limit in Hello.
struct Index {
  Container<FlatIndex, Entry> entries;
  Int size, num_groups;
  std::optional<Int> num_published_groups, num_paged_groups, num_paged, num_recurrent;
  MULTIKV_FIELDS(size, num_groups, num_published_groups, num_paged_groups, num_paged, num_recurrent)
};

using BlockTable = List<List<Int>>;  // [chunk][column]

// Your own look-ups. Nothing means that the name is unknown or the number out of range.
struct Accessors {
  virtual ~Accessors() = default;
  virtual std::optional<FlatIndex> find(const std::string& name) = 0;
  virtual std::optional<Location> payload_at(FlatIndex flat) = 0;
  virtual std::optional<Location> resolve(const std::string& name) = 0;
  virtual std::optional<std::string> first_name() = 0;
  virtual void attach(const Container<GroupId, BlockTable>& tables) = 0;
  virtual Int num_group_block_tables() = 0;
  virtual std::optional<BlockTable> block_table_for_group(GroupId group) = 0;
};

// The allocate level: a Scheduler or an Allocator.

using Tokens = std::vector<std::int64_t>;
using Setting = std::variant<bool, std::int64_t, double, std::string>;

struct Serving {
  std::int64_t steps_in_flight = 1, max_requests = 8, lookahead = 0;
  bool transfers = false, priorities = false;
  std::map<std::string, Setting> settings;  // one that is absent takes your default
  MULTIKV_FIELDS(steps_in_flight, max_requests, lookahead, transfers, priorities, settings)
};

// What either is started with. `serving` is for a scheduler.
struct Setup {
  Topology topology;
  Plan plan;
  Options options;
  Serving serving;
  MULTIKV_FIELDS(topology, plan, options, serving)
};

struct Turn {
  Tokens prompt, output;
  MULTIKV_FIELDS(prompt, output)
};

// No model runs: sample `output`, to its end or to `stop`. The rest comes with an ability.
struct Submit {
  std::string request;
  Tokens prompt, output;
  std::optional<std::int64_t> stop;
  std::int64_t priority = 0;
  std::optional<std::string> adapter, adapter_name, salt;
  std::vector<trace::Media> media;
  std::optional<std::int64_t> max_hit;
  std::int64_t remote = 0;
  bool sends = false;
  std::vector<Turn> turns;
  MULTIKV_FIELDS(request, prompt, output, stop, priority, adapter, adapter_name, salt, media,
                 max_hit, remote, sends, turns)
};

struct Tick {
  std::vector<std::int64_t> accept;       // right drafts, for each request in rotation
  std::vector<std::string> finish, fail;  // requests whose transfer ends
  bool reset = false;
  MULTIKV_FIELDS(accept, finish, fail, reset)
};

// It logs its Header as it is made, and then all that it does. docs/traces.md has the rules.
struct Scheduler {
  virtual ~Scheduler() = default;
  virtual void submit(const Submit& request) = 0;
  virtual void abort(const std::string& request) = 0;  // which may have ended
  virtual void tick(const Tick& tick) = 0;             // starts at most one step
};

struct Chunk {
  std::string request;
  Tokens tokens;
  std::int64_t drafts = 0;
  MULTIKV_FIELDS(request, tokens, drafts)
};

struct Step {
  List<Int> starts, ends;   // [chunk]
  List<BlockTable> tables;  // [group]
  List<List<Int>> slots;    // [group][token]
  List<List<Int>> copies;   // each {group, source, target}
  MULTIKV_FIELDS(starts, ends, tables, slots, copies)
};

// docs/life-cycle.md has the rules, and the refusals. `admit` and `resume` return the prefix hit.
struct Allocator {
  virtual ~Allocator() = default;
  virtual Int admit(const std::string& request, const Tokens& prompt) = 0;
  virtual Step step(const std::vector<Chunk>& chunks) = 0;
  virtual void rollback(const std::string& request, std::int64_t tokens) = 0;
  virtual void preempt(const std::string& request) = 0;
  virtual Int resume(const std::string& request) = 0;
  virtual void free(const std::string& request) = 0;
  virtual List<Int> block_table(const std::string& request, GroupId group) = 0;
  virtual Int num_free_blocks(GroupId group) = 0;

  // Without it, declare the limit `no_fork`.
  virtual void fork(const std::string& /*request*/, const std::string& /*child*/) {
    throw Refusal("unsupported", "this allocator has no fork");
  }
};

// One that stands behind a scheduler, which splits a chunk into passes.
struct ScheduledAllocator : Allocator {
  virtual Int next_pass(const Chunk& chunk) = 0;
};

// The kit adds the levels and features that follow from the Engine's functions.
struct Hello {
  std::string name = "engine";
  std::vector<std::string> policies, layouts, limits, abilities, parallelism;
  std::vector<std::string> features, levels, page_layouts;
  std::optional<std::string> block_ids, precision;
  std::map<std::string, std::vector<Setting>> settings;
  MULTIKV_FIELDS(name, policies, layouts, limits, abilities, parallelism, features, levels,
                 page_layouts, block_ids, precision, settings)
};

// Set the functions that you have. The reference supplies the other levels.
// Their arguments last only for the call.
struct Engine {
  Hello hello;
  std::function<Plan(const Topology&, const Options&)> plan;
  std::function<Index(const Topology&, const Plan&)> index;
  std::function<std::unique_ptr<Accessors>(const Topology&, const Plan&)> accessors;
  std::function<std::unique_ptr<Scheduler>(const Setup&, trace::Log)> scheduler;
  std::function<std::unique_ptr<Allocator>(const Setup&)> allocator;
  std::function<Json(const Json& request)> other;  // the ops of `store` and `forward`
};

}  // namespace multikv
