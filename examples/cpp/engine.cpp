// An engine with the plan and index levels. docs/protocol.md describes its messages.
//
//   c++ -std=c++17 -o engine examples/cpp/engine.cpp
//   multikv check --exec ./engine

#include <iostream>

#include "index.h"
#include "plan.h"

namespace {

using Array = Json::Array;
using Object = Json::Object;

Object describe(Location location) {
  return {{"payload", location.payload == Payload::kPaged ? "paged" : "recurrent"},
          {"slot", location.slot}};
}

Object describe(const MultiKvCacheIndex& index) {
  Array entries;
  for (int64_t number = 0; number < index.size(); ++number) {
    FlatIndex flat{number};
    Object entry = describe(index.payload_at(flat));
    entry.emplace_back("name", index.name_at(flat));
    entry.emplace_back("group", static_cast<int64_t>(index.group_at(flat)));
    entry.emplace_back("layer", index.layer_at(flat));
    entries.push_back(entry);
  }
  return {{"size", index.size()},
          {"num_groups", index.num_groups()},
          {"num_published_groups", index.num_published_groups()},
          {"num_paged_groups", index.num_paged_groups()},
          {"num_paged", index.num_paged()},
          {"num_recurrent", index.num_recurrent()},
          {"entries", entries}};
}

// The feature `accessors`. An engine that does not declare it is asked none of these.
Object access(MultiKvCacheIndex& index, const std::string& op, const Json& request) {
  if (op == "find" || op == "resolve") {
    std::optional<FlatIndex> flat = index.find(request["name"].string());
    if (!flat) throw Refusal{"unknown_cache", "no cache is named " + request["name"].string()};
    if (op == "resolve") return describe(index.payload_at(*flat));
    return {{"flat", static_cast<int64_t>(*flat)}};
  }
  if (op == "payload_at") {
    FlatIndex flat{request["flat"].integer()};
    if (!index.contains(flat)) throw Refusal{"unknown_cache", "the flat index is out of range"};
    return describe(index.payload_at(flat));
  }
  if (op == "first_name") return {{"name", index.name_at(FlatIndex{0})}};
  if (op == "num_group_block_tables") return {{"count", index.num_group_block_tables()}};
  if (op == "block_table_for_group") {
    const Json* table = index.block_table_for_group(GroupId{request["group"].integer()});
    return {{"table", table ? *table : Json()}};
  }
  if (op != "attach") throw Refusal{"unsupported", "this engine has no op " + op};
  index.attach(request["tables"].array());
  return {};
}

// `index` is the one that the last `index` request made.
Json result(const Json& request, std::optional<MultiKvCacheIndex>& index) {
  const std::string& op = request["op"].string();
  if (op == "hello")
    return Object{{"name", "cpp-example"},
                  {"levels", Array{"plan", "index"}},
                  {"policies", Array{"published"}},
                  {"layouts", Array{"block", "pools"}},
                  {"features", Array{"accessors", "borrows"}}};
  if (op == "plan") return plan(request["topology"], request["options"]);
  if (op == "index") return describe(index.emplace(request["topology"], request["plan"]));
  return access(index.value(), op, request);
}

}  // namespace

int main() try {
  std::ios::sync_with_stdio(false);
  std::optional<MultiKvCacheIndex> index;
  for (std::string line; std::getline(std::cin, line);) {
    Json request = Json::parse(line);
    Object answer{{"id", request["id"]}};
    try {
      answer.emplace_back("result", result(request, index));
    } catch (const Refusal& refusal) {
      answer.emplace_back("error", Object{{"code", refusal.code}, {"message", refusal.message}});
    }
    std::cout << Json(answer).dump() << std::endl;  // endl flushes, or multikv would wait in vain
  }
} catch (const std::exception& error) {
  std::cerr << "engine: " << error.what() << '\n';
  return 1;
}
