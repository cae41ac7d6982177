// Replays the file that `multikv vectors` wrote, with no Python. docs/cpp.md has its format.
#pragma once

#include <algorithm>
#include <fstream>
#include <iostream>

#include "server.h"

namespace multikv {
namespace detail {

class Replay {
 public:
  Replay(Engine engine, std::ostream& report) : server_(std::move(engine)), report_(report) {}

  void run(Json vector) {
    if (vector.at("multikv") != 1) throw std::runtime_error("has a format that this kit lacks");
    name_ = vector.at("name").get<std::string>();
    if (!has(hello().features, "borrows")) vector.at("topology").erase("borrows");
    for (const char* level : {"plan", "index"}) {
      bool planning = level == std::string("plan");
      if (!has(hello().levels, level) || !vector.contains(planning ? "options" : "index")) continue;
      level_ = level;
      try {
        require_declared(vector);
        planning ? check_plan(vector) : check_index(vector);
        ++passed_[level_];
      } catch (const Skip& skip) {
        ++skipped_[skip.reason];
      } catch (const Failure& failure) {
        if (failed_++ < kMostShown) report_ << name_ << " · " << level_ << failure.text << "\n";
      }
    }
  }

  // Returns the exit status. Each of its two levels that the engine has must have been checked.
  int finish() {
    int passed = 0, skipped = 0;
    bool idle = passed_.empty();
    for (const auto& [level, count] : passed_) passed += count;
    for (const auto& [reason, count] : skipped_) {
      report_ << count << " skipped: " << reason << "\n";
      skipped += count;
    }
    for (const char* level : {"plan", "index"}) {
      if (failed_ || !has(hello().levels, level) || passed_.count(level)) continue;
      report_ << "no vector was checked at the level " << level << "\n";
      idle = true;
    }
    report_ << (failed_ ? "failed" : idle ? "inconclusive" : "passed") << ": " << passed
            << " passed, " << failed_ << " failed, " << skipped << " skipped" << std::endl;
    return failed_ || idle ? 1 : 0;
  }

 private:
  struct Skip {
    std::string reason;
  };
  struct Failure {
    std::string text;
  };
  static constexpr int kMostShown = 10;

  Server server_;
  std::ostream& report_;
  std::string name_, level_;
  std::map<std::string, int> passed_, skipped_;
  int failed_ = 0;

  const Hello& hello() const { return server_.hello(); }

  static bool has(const std::vector<std::string>& words, const std::string& word) {
    return std::find(words.begin(), words.end(), word) != words.end();
  }

  void require_declared(const Json& vector) const {
    auto require = [&](const std::string& what, const std::vector<std::string>& declared) {
      auto word = vector.at(what).get<std::string>();
      if (!has(declared, word) && (!declared.empty() || has(hello().levels, "plan")))
        throw Skip{"the engine lacks the " + what + " " + word};
    };
    require("policy", hello().policies);
    require("layout", hello().layouts);
    for (const auto& limit : decode<std::vector<std::string>>(vector.at("outside")))
      if (has(hello().limits, limit))
        throw Skip{"outside the limit " + limit + "; export with --exec to get them inside it"};
  }

  // `expected` is a result, or the code of an error.
  Json ask(const Json& request, const Json& expected, const std::string& subject) {
    Json answer = server_.answer(request);
    if (answer.contains("error")) {
      auto code = answer["error"]["code"].get<std::string>();
      auto message = answer["error"]["message"].get<std::string>();
      if (code == "unsupported") throw Skip{message};
      if (expected == code) return expected;
      fail(subject, "answer", expected.is_string() ? expected : "a result", code + ": " + message);
    }
    if (expected.is_string()) fail(subject, "answer", expected, "a result");
    return std::move(answer["result"]);
  }

  [[noreturn]] static void fail(const std::string& subject, const std::string& field,
                                const Json& expected, const Json& got) {
    auto shown = [](const Json& value) { return value.is_null() ? "nothing" : line_of(value); };
    throw Failure{" · " + subject + "\n  " + field + ": expected " + shown(expected) + ", got " +
                  shown(got)};
  }

  // Fails at the first difference. A key that only one of them has is a difference.
  static void compare(const std::string& subject, const std::string& path, const Json& expected,
                      const Json& got) {
    if (expected == got) return;
    if (expected.is_object() && got.is_object()) {
      for (const Json* object : {&expected, &got})
        for (const auto& [key, value] : object->get_ref<const Json::object_t&>())
          compare(subject, path.empty() ? key : path + "." + key, member(expected, key),
                  member(got, key));
    } else if (expected.is_array() && got.is_array()) {
      for (std::size_t at = 0; at < std::max(expected.size(), got.size()); ++at) {
        Json wanted = at < expected.size() ? expected[at] : Json();
        compare(wanted.contains("name") ? wanted["name"].get<std::string>() : subject,
                path + "[" + std::to_string(at) + "]", wanted, at < got.size() ? got[at] : Json());
      }
    }
    fail(subject, path, expected, got);
  }

  static Json member(const Json& object, const std::string& key) {
    return object.contains(key) ? object.at(key) : Json();
  }

  void check_plan(const Json& vector) {
    const Json& expected = vector.at(vector.contains("error") ? "error" : "plan");
    Json got = ask({{"op", "plan"}, {"topology", vector.at("topology")},
                    {"options", vector.at("options")}}, expected, "pool");
    for (const char* cause : {"groups", "pages"})  // before their effects
      compare(cause, cause, member(expected, cause), member(got, cause));
    compare("pool", "", expected, got);
  }

  void check_index(const Json& vector) {
    Json expected = vector.at("index");
    Json got = ask({{"op", "index"}, {"topology", vector.at("topology")},
                    {"plan", vector.at("plan")}}, expected, "counts");
    for (std::string count :
         {"num_published_groups", "num_paged_groups", "num_paged", "num_recurrent"})
      for (Json* index : {&expected, &got})
        if (has(hello().limits, "no_" + count)) index->erase(count);
    compare("counts", "", expected, got);
    if (has(hello().features, "accessors")) check_accessors(vector);
  }

  void expect(const std::string& op, const std::string& key, const Json& argument,
              const Json& expected) {
    std::string call = op + "(" + (key.empty() ? "" : line_of(argument)) + ")";
    compare(call, "", expected, ask({{"op", op}, {key, argument}}, expected, call));
  }

  void check_accessors(const Json& vector) {
    const Json& entries = vector.at("index").at("entries");
    std::map<std::string, std::size_t> flats;
    auto location = [&](std::size_t flat) {
      return Json{{"payload", entries[flat].at("payload")}, {"slot", entries[flat].at("slot")}};
    };
    for (std::size_t flat = 0; flat < entries.size(); ++flat) {
      flats[entries[flat].at("name").get<std::string>()] = flat;
      expect("payload_at", "flat", flat, location(flat));
    }
    for (const auto& [name, owner] : decode<Topology>(vector.at("topology")).borrows)
      flats[name] = flats.at(owner);
    for (const auto& [name, flat] : flats) {
      expect("find", "name", name, {{"flat", flat}});
      expect("resolve", "name", name, location(flat));
    }
    for (const char* op : {"find", "resolve"}) expect(op, "name", "no such cache", "unknown_cache");
    for (const Json& flat : {Json(-1), Json(entries.size())})
      expect("payload_at", "flat", flat, "unknown_cache");
    expect("first_name", "", {}, {{"name", entries.at(0).at("name")}});
    check_tables(vector.at("plan").at("groups").size());
  }

  void check_tables(std::size_t groups) {
    const Json none{{"table", nullptr}};
    expect("num_group_block_tables", "", {}, {{"count", 0}});
    expect("block_table_for_group", "group", 0, none);
    Json tables = Json::array();
    for (std::size_t group = 0; group < groups; ++group)
      tables.push_back(encode(BlockTable{List<Int>{group + 1, group + 1}}));
    expect("attach", "tables", tables, Json::object());
    expect("num_group_block_tables", "", {}, {{"count", groups}});
    for (std::size_t group = 0; group < groups; ++group)
      expect("block_table_for_group", "group", group, {{"table", tables[group]}});
    for (const Json& group : {Json(-1), Json(groups)})
      expect("block_table_for_group", "group", group, none);
  }
};

}  // namespace detail

// Returns the exit status: 0 if all holds; 1 if a vector failed, or none was checked; 2 for a file
// that cannot be read.
inline int replay(Engine engine, const std::string& path, std::ostream& report = std::cout) {
  std::ifstream file(path);
  detail::Replay vectors(std::move(engine), report);
  std::size_t number = 0;
  for (std::string line; std::getline(file, line);) {
    ++number;
    try {
      if (line.find_first_not_of(" \t\r") != std::string::npos) vectors.run(Json::parse(line));
    } catch (const std::exception& error) {
      report << path << ":" << number << ": is no line of `multikv vectors`: " << error.what()
             << std::endl;
      return 2;
    }
  }
  if (file.eof()) return vectors.finish();
  report << path << ": cannot be read" << std::endl;
  return 2;
}

}  // namespace multikv
