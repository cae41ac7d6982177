// The lines of a trace: what an engine does to its cache, in the order in which the device acts.
// docs/traces.md has the rules. This header needs no JSON; trace_writer.h writes the lines.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <variant>

#include "fields.h"

namespace multikv::trace {

// A block id or a slot. A negative one is none.
struct Address : Int {
  using Int::Int;
  constexpr Address(Int number) : Int(number) {}
};
using Addresses = List<Address>;

// Block ids run from 0 to `blocks` - 1. A `reserved` one means none, and holds nothing.
struct Pool {
  Int blocks;
  List<Int> reserved{};
  MULTIKV_FIELDS(blocks, reserved)
};

// Caches that share a block table.
struct Group {
  std::string keep;  // all, window, chunk, ring or state
  Int block_tokens;
  Int pool{};
  std::optional<Int> span{};         // of a window, a chunk or a ring
  std::optional<Int> most_blocks{};  // that one request holds
  bool restarts = false;             // a ring that starts empty at a prefix hit
  bool reads_ahead = false;          // a drafter's cache, whose row depends on the next token too
  MULTIKV_FIELDS(keep, block_tokens, pool, span, most_blocks, restarts, reads_ahead)
};

// The prefixes that the engine keeps, each a multiple of `unit` tokens.
struct Reuse {
  Int unit;
  bool promised = false;  // a lost hit is a failure, and not a warning
  bool lru = false;
  List<std::string> keeps{"all"};  // any of all, prompt, end and junction
  Int ahead{};                     // the tokens after a prefix that a request must share too
  Int margin{};                    // by how many tokens a hit may fall short
  bool media = true;               // false if a request with media shares nothing
  MULTIKV_FIELDS(unit, promised, lru, keeps, ahead, margin, media)
};

// The first line.
struct Header {
  static constexpr const char* op = "trace";
  static constexpr int multikv = 1;
  List<Pool> pools;
  List<Group> groups;
  std::optional<Reuse> reuse{};
  Int steps_in_flight = 1;
  bool late_free = false;  // a block that nobody holds may take a while to count as free
  MULTIKV_FIELDS(op, multikv, pools, groups, reuse, steps_in_flight, late_free)
};

// The tokens from `offset` are placeholders for this image, sound or embedding.
struct Media {
  std::string id;
  Int offset, length;
  MULTIKV_FIELDS(id, offset, length)
};

// A request has arrived, or its prompt has grown.
struct Request {
  static constexpr const char* op = "request";
  std::string request;
  List<Int> tokens;
  std::optional<std::string> salt{}, adapter{};
  List<Media> media{};
  std::optional<Int> max_hit{};
  MULTIKV_FIELDS(op, request, tokens, salt, adapter, media, max_hit)
};

// The blocks that a request holds in a group: all, or some from `column` on.
struct Table {
  static constexpr const char* op = "table";
  std::string request;
  Int group;
  Addresses blocks;
  std::optional<Int> column{};
  MULTIKV_FIELDS(op, request, group, blocks, column)
};

// The block with the state before a chunk, and each {length, block} that receives a state.
struct State {
  Int group;
  Address read = -1;
  List<std::pair<Int, Int>> saved{};
  bool reads_first = false;  // a chunk from position 0 reads it too, so it must hold zeros
  MULTIKV_FIELDS(group, read, saved, reads_first)
};

// The tokens that a step runs for one request. A first chunk that starts after 0 is a prefix hit.
struct Chunk {
  std::string request;
  Int start;
  List<Int> tokens;
  List<Addresses> tables{};                // each group's whole table, in place of Table lines
  List<State> states{};                    // one for each group of states
  List<std::optional<Addresses>> slots{};  // each group's slot mapping, as the kernel gets it
  Int drafts{};                            // the last tokens, which may be rolled back
  Int lookahead{};                         // slots after the last token that a drafter writes
  MULTIKV_FIELDS(request, start, tokens, tables, states, slots, drafts, lookahead)

  // The usual state: the kernel reads this block, and leaves in it the state after the last token.
  void in_place(Int group, Int block) {
    states.push_back({group, block, {{start + Int(tokens.size()), block}}});
  }
};

// One forward pass. `padding` has each {group, slot} that its padding tokens write.
struct Step {
  static constexpr const char* op = "step";
  List<Chunk> chunks{};
  List<std::pair<Int, Int>> padding{};
  MULTIKV_FIELDS(op, chunks, padding)
};

// The oldest step in flight has ended.
struct Done {
  static constexpr const char* op = "done";
  MULTIKV_FIELDS(op)
};

// The last `tokens` drafts were rejected, and the others accepted.
struct Rollback {
  static constexpr const char* op = "rollback";
  std::string request;
  Int tokens;
  MULTIKV_FIELDS(op, request, tokens)
};

// One block is copied to another, as part of the next step or, if `late`, of the last.
struct Copy {
  static constexpr const char* op = "copy";
  Int source, target;
  Int pool{};
  bool late = false;
  MULTIKV_FIELDS(op, source, target, pool, late)
};

struct Zero {
  static constexpr const char* op = "zero";
  List<Int> blocks;
  Int pool{};
  MULTIKV_FIELDS(op, blocks, pool)
};

// Nothing is written, but the blocks' content no longer counts.
struct Discard {
  static constexpr const char* op = "discard";
  List<Int> blocks;
  Int pool{};
  MULTIKV_FIELDS(op, blocks, pool)
};

// A transfer begins to write the tokens from `start` to `end` through a request's tables.
struct Load {
  static constexpr const char* op = "load";
  std::string request;
  Int start, end;
  List<std::pair<Int, Int>> states{};  // each {group, block} that receives a state
  bool ordered = false;                // the device waits for it
  MULTIKV_FIELDS(op, request, start, end, states, ordered)
};

// A transfer begins to read the rows that a request needs after `end` tokens.
struct Send {
  static constexpr const char* op = "send";
  std::string request;
  Int end;
  MULTIKV_FIELDS(op, request, end)
};

// A request's transfer ends. A load that failed wrote nothing right from `failed_at` on.
struct Arrived {
  static constexpr const char* op = "arrived";
  std::string request;
  std::optional<Int> failed_at{};
  MULTIKV_FIELDS(op, request, failed_at)
};

// A request is preempted, and holds nothing.
struct Release {
  static constexpr const char* op = "release";
  std::string request;
  bool for_room = true;
  MULTIKV_FIELDS(op, request, for_room)
};

struct End {
  static constexpr const char* op = "end";
  std::string request;
  std::string reason = "finished";    // or aborted, or failed
  std::optional<List<Int>> output{};  // what the client got
  MULTIKV_FIELDS(op, request, reason, output)
};

// For each pool, the blocks that the engine counts as free or evictable.
struct Free {
  static constexpr const char* op = "free";
  List<Int> blocks{};
  MULTIKV_FIELDS(op, blocks)
};

// The weights have changed, so nothing that is cached may be read again.
struct Reset {
  static constexpr const char* op = "reset";
  MULTIKV_FIELDS(op)
};

// The engine has done all that it will do. A whole trace ends with this.
struct Idle {
  static constexpr const char* op = "idle";
  MULTIKV_FIELDS(op)
};

using Line = std::variant<Header, Request, Table, Step, Done, Rollback, Copy, Zero, Discard, Load,
                          Send, Arrived, Release, End, Free, Reset, Idle>;

// Where an engine sends its lines: to a Writer, or to the suite.
using Log = std::function<void(const Line&)>;

}  // namespace multikv::trace
