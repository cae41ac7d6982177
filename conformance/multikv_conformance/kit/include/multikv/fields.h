// What the kit's structs are made of. An engine fills them from its own types, with no casts.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <type_traits>
#include <utility>
#include <vector>

// Names the members of a struct that are the keys of its JSON object.
#define MULTIKV_FIELDS(...)                   \
  template <class Visitor>                    \
  void visit_fields(Visitor& visitor) {       \
    visitor(#__VA_ARGS__, __VA_ARGS__);       \
  }                                           \
  template <class Visitor>                    \
  void visit_fields(Visitor& visitor) const { \
    visitor(#__VA_ARGS__, __VA_ARGS__);       \
  }

namespace multikv {

// An integer of any type.
class Int {
 public:
  constexpr Int() = default;
  template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
  constexpr Int(Integer number) : value_(static_cast<std::int64_t>(number)) {}
  constexpr operator std::int64_t() const { return value_; }

 private:
  std::int64_t value_ = 0;
};

// A vector that can be made from any container whose items convert, nested ones too.
template <class Item>
struct List : std::vector<Item> {
  List() = default;
  List(std::initializer_list<Item> items) : std::vector<Item>(items) {}
  template <class Items, class Given = decltype(*std::begin(std::declval<const Items&>())),
            std::enable_if_t<std::is_convertible_v<Given, Item>, int> = 0>
  List(const Items& items) : std::vector<Item>(std::begin(items), std::end(items)) {}
};

}  // namespace multikv
