// The protocol's loop: a request on each line of stdin, and its answer on stdout.
#pragma once

#include <algorithm>
#include <cstdio>
#include <iostream>

#if __has_include(<unistd.h>)
#include <unistd.h>
#endif

#include "engine.h"

namespace multikv {

class Server {
 public:
  explicit Server(Engine engine) : engine_(std::move(engine)) {
    Hello& declared = engine_.hello;
    if (engine_.plan) declared.levels.push_back("plan");
    if (engine_.index) declared.levels.push_back("index");
    if (engine_.allocator || engine_.scheduler) declared.levels.push_back("allocate");
    if (engine_.accessors) declared.features.push_back("accessors");
    if (engine_.scheduler) declared.features.push_back("scheduler");
  }
  Server(const Server&) = delete;  // a scheduler's log points into it
  Server& operator=(const Server&) = delete;

  const Hello& hello() const { return engine_.hello; }

  // An object with `result` or with `error`.
  Json answer(const Json& request) {
    try {
      Json given = result(field<std::string>(request, "op"), request);
      return {{"result", given.is_null() ? Json::object() : std::move(given)}};
    } catch (const Refusal& refusal) {
      return error(refusal.code, refusal.what());
    } catch (const std::exception& exception) {
      return error("internal", exception.what());
    }
  }

  std::string answer_line(const std::string& line) {
    Json request = Json::parse(line, nullptr, false);
    Json reply = request.is_object() ? answer(request) : error("bad_input", "is no JSON object");
    reply["id"] = request.is_object() ? request["id"] : Json();
    return line_of(reply);
  }

 private:
  Engine engine_;
  Json lines_ = Json::array();  // what the scheduler has logged since the last tick
  bool submitting_ = false;
  std::size_t groups_ = 0;
  std::unique_ptr<Accessors> accessors_;
  std::unique_ptr<Allocator> allocator_;
  std::unique_ptr<Scheduler> scheduler_;

  static Json error(const std::string& code, const std::string& message) {
    return {{"error", {{"code", code}, {"message", message}}}};
  }

  // Without a key, the whole request.
  template <class Value>
  static Value field(const Json& request, const std::string& key = "") {
    try {
      return decode<Value>(key.empty() ? request : request.at(key));
    } catch (const Json::exception& exception) {
      throw Refusal("bad_input", (key.empty() ? "request" : key) + ": " + exception.what());
    }
  }

  static bool among(const std::string& op, std::initializer_list<const char*> ops) {
    return std::find(ops.begin(), ops.end(), op) != ops.end();
  }

  template <class Part>
  static Part& opened(const std::unique_ptr<Part>& part, const std::string& op) {
    if (!part) throw Refusal("bad_input", "op: must follow a request with the op " + op);
    return *part;
  }

  Json result(const std::string& op, const Json& request) {
    if (op == "hello") {
      if (field<std::int64_t>(request, "protocol") != 1)
        throw Refusal("unsupported", "this kit speaks protocol 1");
      return encode(engine_.hello);
    }
    if (engine_.plan && op == "plan")
      return encode(
          engine_.plan(field<Topology>(request, "topology"), field<Options>(request, "options")));
    if (engine_.index && op == "index")
      return open_index(field<Topology>(request, "topology"), field<Plan>(request, "plan"));
    if (engine_.accessors && among(op, {"find", "payload_at", "resolve", "first_name", "attach",
                                        "num_group_block_tables", "block_table_for_group"}))
      return look_up(opened(accessors_, "index"), op, request);
    if (engine_.scheduler && op == "scheduler") return open_scheduler(field<Setup>(request));
    if (engine_.scheduler && among(op, {"submit", "abort", "tick"}))
      return schedule(opened(scheduler_, "scheduler"), op, request);
    if (engine_.allocator && op == "allocator") return open_allocator(field<Setup>(request));
    if (engine_.allocator && among(op, {"admit", "step", "rollback", "fork", "preempt", "resume",
                                        "free", "holdings", "next_pass"}))
      return allocate(opened(allocator_, "allocator"), op, request);
    if (engine_.other) return engine_.other(request);
    throw Refusal("unsupported", "this engine has no op " + op);
  }

  static Json located(const Location& slot) {
    bool paged = std::holds_alternative<PagedSlot>(slot);
    return {{"payload", paged ? "paged" : "recurrent"}, {"slot", encode(slot)}};
  }

  template <class Value>
  static Value known(const std::optional<Value>& found) {
    if (!found) throw Refusal("unknown_cache", "there is no such cache");
    return *found;
  }

  Json open_index(const Topology& topology, const Plan& plan) {
    accessors_.reset();
    Index index = engine_.index(topology, plan);
    if (engine_.accessors) accessors_ = engine_.accessors(topology, plan);
    Json listed = encode(index);
    Json& entries = listed["entries"] = Json::array();
    for (const Entry& entry : index.entries) {
      Json item = located(entry.slot);
      item["name"] = entry.name;
      item["group"] = encode(entry.group);
      item["layer"] = encode(entry.layer);
      entries.push_back(std::move(item));
    }
    return listed;
  }

  static Json look_up(Accessors& index, const std::string& op, const Json& request) {
    auto name = [&] { return field<std::string>(request, "name"); };
    auto number = [&](const char* key) { return field<std::int64_t>(request, key); };
    if (op == "find") return {{"flat", encode(known(index.find(name())))}};
    if (op == "payload_at") return located(known(index.payload_at(FlatIndex(number("flat")))));
    if (op == "resolve") return located(known(index.resolve(name())));
    if (op == "first_name") return {{"name", known(index.first_name())}};
    if (op == "num_group_block_tables") return {{"count", encode(index.num_group_block_tables())}};
    if (op == "block_table_for_group")
      return {{"table", encode(index.block_table_for_group(GroupId(number("group"))))}};
    index.attach(field<Container<GroupId, BlockTable>>(request, "tables"));
    return {};
  }

  // The suite writes each request's first line, and `idle`. An engine may log them all the same.
  Json open_scheduler(const Setup& setup) {
    scheduler_.reset();
    lines_.clear();
    submitting_ = false;
    scheduler_ = engine_.scheduler(setup, [this](const trace::Line& line) {
      bool first = submitting_ && std::holds_alternative<trace::Request>(line);
      if (!first && !std::holds_alternative<trace::Idle>(line)) lines_.push_back(encode(line));
    });
    if (lines_.empty() || lines_.front().at("op") != trace::Header::op)
      throw std::logic_error("a scheduler must log its trace::Header first, as it is made");
    Json header = std::move(lines_.front());
    lines_.erase(lines_.begin());
    return {{"header", std::move(header)}};
  }

  Json schedule(Scheduler& scheduler, const std::string& op, const Json& request) {
    submitting_ = op == "submit";
    if (op == "submit") scheduler.submit(field<Submit>(request));
    if (op == "abort") scheduler.abort(field<std::string>(request, "request"));
    if (op != "tick") return {};
    scheduler.tick(field<Tick>(request));
    return {{"trace", std::exchange(lines_, Json::array())}};
  }

  Json open_allocator(const Setup& setup) {
    allocator_.reset();
    allocator_ = engine_.allocator(setup);
    groups_ = setup.plan.groups.size();
    return {{"scheduled", dynamic_cast<ScheduledAllocator*>(allocator_.get()) != nullptr}};
  }

  Json allocate(Allocator& allocator, const std::string& op, const Json& request) const {
    if (op == "step") return encode(allocator.step(field<std::vector<Chunk>>(request, "chunks")));
    if (op == "holdings")
      return holdings(allocator, field<std::vector<std::string>>(request, "requests"));
    if (op == "next_pass") {
      auto* scheduled = dynamic_cast<ScheduledAllocator*>(&allocator);
      if (!scheduled) throw Refusal("unsupported", "this allocator is not scheduled");
      return {{"tokens", encode(scheduled->next_pass(field<Chunk>(request, "chunk")))}};
    }
    auto name = field<std::string>(request, "request");
    if (op == "admit")
      return {{"hit", encode(allocator.admit(name, field<Tokens>(request, "prompt")))}};
    if (op == "resume") return {{"hit", encode(allocator.resume(name))}};
    if (op == "rollback") allocator.rollback(name, field<std::int64_t>(request, "tokens"));
    if (op == "fork") allocator.fork(name, field<std::string>(request, "child"));
    if (op == "preempt") allocator.preempt(name);
    if (op == "free") allocator.free(name);
    return {};
  }

  Json holdings(Allocator& allocator, const std::vector<std::string>& requests) const {
    List<Int> counts;
    std::map<std::string, List<List<Int>>> tables;
    for (std::size_t group = 0; group < groups_; ++group) {
      counts.push_back(allocator.num_free_blocks(GroupId(group)));
      for (const std::string& name : requests)
        tables[name].push_back(allocator.block_table(name, GroupId(group)));
    }
    return {{"free", encode(counts)}, {"tables", encode(tables)}};
  }
};

// Answers until stdin ends, and returns the exit status. Whatever the engine prints goes to stderr.
inline int serve(Engine engine) {
  std::FILE* answers = stdout;
#if __has_include(<unistd.h>)
  answers = fdopen(dup(STDOUT_FILENO), "w");
  if (!answers || dup2(STDERR_FILENO, STDOUT_FILENO) < 0) return 2;
#endif
  Server server(std::move(engine));
  for (std::string line; std::getline(std::cin, line);) {
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    std::string answer = server.answer_line(line) + '\n';
    std::cout.flush();
    std::fflush(stdout);
    if (std::fputs(answer.c_str(), answers) < 0 || std::fflush(answers) != 0) return 2;
  }
  return 0;
}

}  // namespace multikv
