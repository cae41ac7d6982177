// The kit's structs as JSON, and back. It adds nothing to nlohmann's namespace.
#pragma once

#if !__has_include(<nlohmann/json.hpp>)
#error "multikv needs nlohmann/json: install it, or set MULTIKV_JSON_DIR to your own copy"
#endif

#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <variant>

#include "fields.h"
#include "index.h"
#include "trace.h"

namespace multikv {

using Json = nlohmann::json;

namespace detail {

template <template <class...> class Kind, class Value>
inline constexpr bool is = false;
template <template <class...> class Kind, class... Arguments>
inline constexpr bool is<Kind, Kind<Arguments...>> = true;

template <class Value>
inline constexpr bool is_list = is<std::vector, Value> || is<List, Value> || is<Container, Value>;
template <class Value>
inline constexpr bool is_plain =
    std::is_arithmetic_v<Value> || std::is_convertible_v<Value, std::string>;

// Takes the first name from what MULTIKV_FIELDS was given.
inline std::string next_name(const char*& names) {
  std::string name;
  for (; *names && *names != ','; ++names) name += *names;
  while (*names == ',' || *names == ' ') ++names;
  return name;
}

}  // namespace detail

// A field with no value is left out.
template <class Value>
Json encode(const Value& value) {
  if constexpr (detail::is_plain<Value>) {
    return Json(value);
  } else if constexpr (std::is_same_v<Value, trace::Address>) {
    return value < 0 ? Json() : Json(std::int64_t{value});
  } else if constexpr (std::is_same_v<Value, Int>) {
    return Json(std::int64_t{value});
  } else if constexpr (std::is_base_of_v<Ordinal<Value>, Value>) {
    return Json(value.value());
  } else if constexpr (detail::is<std::optional, Value>) {
    return value ? encode(*value) : Json();
  } else if constexpr (detail::is<std::variant, Value>) {
    return std::visit([](const auto& held) { return encode(held); }, value);
  } else if constexpr (detail::is<std::pair, Value>) {
    return Json::array({encode(value.first), encode(value.second)});
  } else if constexpr (detail::is_list<Value>) {
    Json items = Json::array();
    for (const auto& item : value) items.push_back(encode(item));
    return items;
  } else if constexpr (detail::is<std::map, Value>) {
    Json object = Json::object();
    for (const auto& [key, item] : value) object[key] = encode(item);
    return object;
  } else {
    Json object = Json::object();
    auto put = [&](const char*& names, Json field) {
      std::string name = detail::next_name(names);
      if (!field.is_null()) object[name] = std::move(field);
    };
    auto put_all = [&](const char* names, const auto&... all) { (put(names, encode(all)), ...); };
    value.visit_fields(put_all);
    return object;
  }
}

// A field that is left out keeps its default. One of the wrong type throws Json::exception.
template <class Value>
Value decode(const Json& json) {
  Value value{};
  if constexpr (detail::is_plain<Value>) {
    json.get_to(value);
  } else if constexpr (std::is_same_v<Value, Int>) {
    value = json.get<std::int64_t>();
  } else if constexpr (detail::is<std::optional, Value>) {
    value = decode<typename Value::value_type>(json);
  } else if constexpr (detail::is<std::variant, Value>) {  // a scheduler's setting
    if (json.is_boolean()) return json.get<bool>();
    if (json.is_number_integer()) return json.get<std::int64_t>();
    if (json.is_number()) return json.get<double>();
    value = json.get<std::string>();
  } else if constexpr (detail::is_list<Value>) {
    for (const Json& item : json.get_ref<const Json::array_t&>())
      value.push_back(decode<std::decay_t<decltype(*value.begin())>>(item));
  } else if constexpr (detail::is<std::map, Value>) {
    for (const auto& [key, item] : json.get_ref<const Json::object_t&>())
      value[key] = decode<typename Value::mapped_type>(item);
  } else {
    auto take = [&](const char*& names, auto& field) {
      auto found = json.find(detail::next_name(names));
      if (found != json.end() && !found->is_null())
        field = decode<std::decay_t<decltype(field)>>(*found);
    };
    auto take_all = [&](const char* names, auto&... all) { (take(names, all), ...); };
    value.visit_fields(take_all);
  }
  return value;
}

// One line, without its end. Bytes that are not UTF-8 are replaced.
inline std::string line_of(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace multikv
