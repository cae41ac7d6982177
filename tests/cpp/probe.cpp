// The parts of the kit that examples/kit leaves out. The plan and the index are examples/cpp's.
// BUG names a fault to put in.

#include <multikv/main.h>
#include <multikv/trace_writer.h>

#include <set>

#include "cpp/index.h"
#include "cpp/plan.h"

namespace kit = multikv;
namespace trace = multikv::trace;

namespace {

bool bug(const std::string& name) { return std::getenv("BUG") && name == std::getenv("BUG"); }

template <class Value>
Json theirs(const Value& value) {
  return Json::parse(kit::encode(value).dump());
}

kit::Plan pack(const kit::Topology& topology, const kit::Options& options) try {
  std::printf("an engine may print\n");
  if (bug("throws")) throw std::runtime_error("an assertion");
  if (bug("unsupported")) throw kit::Refusal("unsupported", "not today");
  Json packed = plan(theirs(topology), theirs(options));
  auto result = kit::decode<kit::Plan>(kit::Json::parse(packed.dump()));
  if (bug("stride")) ++result.pages.begin()->second.stride;
  if (bug("span")) result.groups[0].span = 1;
  return result;
} catch (const Refusal& refusal) {
  if (bug("no-refusal")) return {};
  throw kit::Refusal(refusal.code, refusal.message);
}

kit::Location slot_at(const MultiKvCacheIndex& own, FlatIndex flat) {
  Location at = own.payload_at(flat);
  if (at.payload == Payload::kPaged) return kit::PagedSlot(at.slot);
  return kit::RecurrentSlot(at.slot);
}

kit::Index list(const kit::Topology& topology, const kit::Plan& plan) {
  MultiKvCacheIndex own(theirs(topology), theirs(plan));
  kit::Index index;
  for (int64_t number = 0; number < own.size(); ++number) {
    FlatIndex flat{number};
    kit::GroupId group(static_cast<int64_t>(own.group_at(flat)));
    index.entries.push_back({own.name_at(flat), group, own.layer_at(flat), slot_at(own, flat)});
  }
  index.size = own.size();
  index.num_groups = bug("empty-group") ? own.num_published_groups() : own.num_groups();
  index.num_published_groups = own.num_published_groups();
  index.num_paged_groups = own.num_paged_groups();
  if (!bug("no-count")) index.num_paged = own.num_paged();
  index.num_recurrent = own.num_recurrent();
  return index;
}

struct LookUps : kit::Accessors {
  MultiKvCacheIndex own;
  kit::Container<kit::GroupId, kit::BlockTable> attached;

  LookUps(const kit::Topology& topology, const kit::Plan& plan)
      : own(theirs(topology), theirs(plan)) {}

  std::optional<kit::FlatIndex> find(const std::string& name) override {
    auto flat = own.find(name);
    return flat ? std::optional(kit::FlatIndex(static_cast<int64_t>(*flat))) : std::nullopt;
  }
  std::optional<kit::Location> payload_at(kit::FlatIndex flat) override {
    if (!own.contains(FlatIndex{flat.value()})) return std::nullopt;
    return slot_at(own, FlatIndex{flat.value()});
  }
  std::optional<kit::Location> resolve(const std::string& name) override {
    auto flat = find(name);
    if (flat && bug("resolve") && payload_at(*flat)->index() == 0)
      return kit::PagedSlot(flat->value());
    return flat ? payload_at(*flat) : std::nullopt;
  }
  std::optional<std::string> first_name() override { return own.name_at(FlatIndex{0}); }
  void attach(const kit::Container<kit::GroupId, kit::BlockTable>& tables) override {
    attached = tables;
  }
  kit::Int num_group_block_tables() override { return attached.size(); }
  std::optional<kit::BlockTable> block_table_for_group(kit::GroupId group) override {
    if (!attached.contains(group)) return std::nullopt;
    return attached[bug("table") ? kit::GroupId(0) : group];
  }
};

// Full attention in one pool, with no prefix caching.
struct Pages : kit::ScheduledAllocator {
  struct Request {
    int64_t length = 0;
    std::vector<std::vector<int64_t>> tables;
  };
  std::vector<int64_t> sizes;
  std::set<int64_t> unheld;
  std::map<std::string, Request> requests;

  explicit Pages(const kit::Setup& setup) {
    for (const kit::Group& group : setup.plan.groups) sizes.push_back(group.block_tokens);
    for (int64_t block = 1; block < setup.plan.num_blocks; ++block) unheld.insert(block);
  }

  void resize(Request& request, int64_t length) {
    Request resized{length, request.tables};
    std::set<int64_t> left = unheld;
    for (size_t group = 0; group < sizes.size(); ++group) {
      auto columns = static_cast<size_t>((length + sizes[group] - 1) / sizes[group]);
      auto& table = resized.tables[group];
      for (; table.size() > columns; table.pop_back()) left.insert(table.back());
      for (; table.size() < columns; left.erase(left.begin())) {
        if (left.empty()) throw kit::Refusal("pool_full", "no block is free");
        table.push_back(*left.begin());
      }
    }
    request = resized;
    unheld = left;
  }

  kit::Int admit(const std::string& name, const kit::Tokens&) override {
    requests[name].tables.resize(sizes.size());
    return 0;
  }
  kit::Int next_pass(const kit::Chunk& chunk) override { return chunk.tokens.size(); }
  kit::Step step(const std::vector<kit::Chunk>& chunks) override {
    Request& request = requests.at(chunks.at(0).request);
    int64_t start = request.length;
    resize(request, start + static_cast<int64_t>(chunks[0].tokens.size()));
    kit::Step made{{start}, {request.length}, {}, {}, {}};
    for (size_t group = 0; group < sizes.size(); ++group) {
      made.tables.push_back({request.tables[group]});
      auto& slots = made.slots.emplace_back();
      for (int64_t at = start, size = sizes[group]; at < request.length; ++at)
        slots.push_back(request.tables[group][static_cast<size_t>(at / size)] * size + at % size);
    }
    return made;
  }
  void rollback(const std::string& name, int64_t tokens) override {
    resize(requests.at(name), requests.at(name).length - tokens);
  }
  void preempt(const std::string& name) override { resize(requests.at(name), 0); }
  kit::Int resume(const std::string&) override { return 0; }
  void free(const std::string& name) override {
    preempt(name);
    requests.erase(name);
  }
  kit::List<kit::Int> block_table(const std::string& name, kit::GroupId group) override {
    return requests.at(name).tables[static_cast<size_t>(group.value())];
  }
  kit::Int num_free_blocks(kit::GroupId) override { return unheld.size(); }
};

// Every kind of line, from the types that engines have.
void log_every_line(const trace::Log& log) {
  std::vector<int> tokens{7, 8};
  std::vector<std::vector<int32_t>> tables{{-1, 3}, {4}};
  std::string name = "a \"\n\xff";
  log(trace::Header{{{9, {0}}}, {{"window", 4, 0, 8, 3, true, true}}, {{4, true, true}}, 2, true});
  log(trace::Request{name, tokens, "salt", "adapter", {{"image", 0, 1}}, size_t{1}});
  log(trace::Table{"a", 1, tables[0], 2});
  log(trace::Step{{{"a", tokens.size(), tokens, tables, {{1, 4, {{4, 5}}, true}}, tables, 1, 2}},
                  {{0, 3}}});
  log(trace::Done{});
  log(trace::Rollback{"a", 1});
  log(trace::Copy{1, 2, 3, true});
  log(trace::Zero{tokens, 1});
  log(trace::Discard{{7, 8}});
  log(trace::Load{"a", 0, 4, {{1, 5}}, true});
  log(trace::Send{"a", 4});
  log(trace::Arrived{"a", 0});
  log(trace::Release{"a", false});
  log(trace::End{"a", "aborted", tokens});
  log(trace::Free{{5}});
  log(trace::Reset{});
  log(trace::Idle{});
}

// What the kit has read of a request.
kit::Json echo(const kit::Json& request) {
  if (request.at("op") == "echo_submit") return kit::encode(kit::decode<kit::Submit>(request));
  return kit::encode(kit::decode<kit::Setup>(request));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc == 2 && argv[1] == std::string("--lines")) {
    log_every_line(trace::Writer(std::cout));
    return 0;
  }
  kit::Engine engine;
  engine.hello.policies = {"published"};
  engine.hello.layouts = {"block"};
  engine.hello.features = {"borrows"};
  engine.plan = pack;
  engine.index = list;
  engine.accessors = [](const auto& topology, const auto& plan) {
    return std::make_unique<LookUps>(topology, plan);
  };
  engine.other = echo;
  if (std::getenv("ALLOCATOR")) {
    engine.hello.limits = {"no_window", "no_chunk", "no_ring", "no_state", "no_prefix_caching"};
    engine.allocator = [](const kit::Setup& setup) { return std::make_unique<Pages>(setup); };
  } else {
    engine.hello.layouts.push_back("pools");
  }
  return kit::main(argc, argv, engine);
}
