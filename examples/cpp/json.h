// As much JSON as the protocol's plan and index levels need: their only numbers are integers.
#pragma once

#include <charconv>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

class Json {
 public:
  using Array = std::vector<Json>;
  using Object = std::vector<std::pair<std::string, Json>>;

  Json() = default;  // null, which also stands for a field that was left out
  Json(int64_t number) : value_(number) {}
  Json(std::string text) : value_(std::move(text)) {}
  Json(const char* text) : value_(std::string(text)) {}
  Json(Array items) : value_(std::move(items)) {}
  Json(Object fields) : value_(std::move(fields)) {}

  static Json parse(std::string_view text) {
    Json value = read(text);
    if (peek(text)) throw std::runtime_error("text follows the JSON value");
    return value;
  }

  // Each throws if the value has another type.
  bool boolean() const { return std::get<bool>(value_); }
  int64_t integer() const { return std::get<int64_t>(value_); }
  const std::string& string() const { return std::get<std::string>(value_); }
  const Array& array() const { return std::get<Array>(value_); }
  const Object& object() const { return std::get<Object>(value_); }

  bool is_null() const { return std::holds_alternative<std::monostate>(value_); }
  int64_t integer_or(int64_t absent) const { return is_null() ? absent : integer(); }

  const Json& operator[](std::string_view key) const {
    static const Json absent;
    for (const auto& [name, value] : object())
      if (name == key) return value;
    return absent;
  }

  // One line. Null fields are left out.
  std::string dump() const {
    if (is_null()) return "null";
    if (auto* flag = std::get_if<bool>(&value_)) return *flag ? "true" : "false";
    if (auto* number = std::get_if<int64_t>(&value_)) return std::to_string(*number);
    if (auto* text = std::get_if<std::string>(&value_)) return quoted(*text);
    std::string inside;
    auto add = [&](const std::string& part) { inside += (inside.empty() ? "" : ",") + part; };
    if (auto* items = std::get_if<Array>(&value_)) {
      for (const Json& item : *items) add(item.dump());
      return "[" + inside + "]";
    }
    for (const auto& [name, value] : object())
      if (!value.is_null()) add(quoted(name) + ":" + value.dump());
    return "{" + inside + "}";
  }

 private:
  std::variant<std::monostate, bool, int64_t, std::string, Array, Object> value_;

  static std::string quoted(const std::string& text) {
    std::string out = "\"";
    for (unsigned char c : text) {
      if (c < 0x20) {
        out += c < 0x10 ? "\\u000" : "\\u001";
        out += "0123456789abcdef"[c & 15];
      } else {
        if (c == '"' || c == '\\') out += '\\';
        out += static_cast<char>(c);
      }
    }
    return out + '"';
  }

  // The readers below consume the start of `rest`.
  static char peek(std::string_view& rest) {
    while (!rest.empty() && std::string_view(" \t\r\n").find(rest[0]) != rest.npos)
      rest.remove_prefix(1);
    return rest.empty() ? '\0' : rest[0];
  }

  static bool take(std::string_view& rest, std::string_view word) {
    peek(rest);
    if (rest.substr(0, word.size()) != word) return false;
    rest.remove_prefix(word.size());
    return true;
  }

  static void expect(std::string_view& rest, std::string_view word) {
    if (!take(rest, word)) throw std::runtime_error("expected " + std::string(word) + " in JSON");
  }

  static Json read(std::string_view& rest) {
    if (take(rest, "null")) return {};
    for (bool flag : {true, false}) {
      if (!take(rest, flag ? "true" : "false")) continue;
      Json value;
      value.value_ = flag;
      return value;
    }
    if (peek(rest) == '"') return read_string(rest);
    if (take(rest, "[")) {
      Array items;
      while (!take(rest, "]")) {
        if (!items.empty()) expect(rest, ",");
        items.push_back(read(rest));
      }
      return items;
    }
    if (take(rest, "{")) {
      Object fields;
      while (!take(rest, "}")) {
        if (!fields.empty()) expect(rest, ",");
        std::string name = read_string(rest);
        expect(rest, ":");
        fields.emplace_back(std::move(name), read(rest));
      }
      return fields;
    }
    return read_integer(rest, rest.size(), 10);
  }

  static int64_t read_integer(std::string_view& rest, size_t most_digits, int base) {
    std::string_view digits = rest.substr(0, most_digits);
    int64_t number = 0;
    auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number, base);
    if (error != std::errc()) throw std::runtime_error("expected a value in JSON");
    rest.remove_prefix(static_cast<size_t>(end - digits.data()));
    return number;
  }

  static std::string read_string(std::string_view& rest) {
    auto next = [&] {
      if (rest.empty()) throw std::runtime_error("a JSON string does not end");
      char c = rest[0];
      rest.remove_prefix(1);
      return c;
    };
    expect(rest, "\"");
    std::string text;
    for (char c = next(); c != '"'; c = next()) {
      if (c != '\\') {
        text += c;
      } else if ((c = next()) != 'u') {
        size_t place = std::string_view("bfnrt").find(c);
        text += place == std::string_view::npos ? c : "\b\f\n\r\t"[place];
      } else {
        int64_t point = read_integer(rest, 4, 16);
        if (point >= 0xD800 && point < 0xDC00) {  // the first of a surrogate pair
          expect(rest, "\\u");
          point = 0x10000 + ((point - 0xD800) << 10) + (read_integer(rest, 4, 16) - 0xDC00);
        }
        text += utf8(point);
      }
    }
    return text;
  }

  static std::string utf8(int64_t point) {
    int more = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
    const int lead[] = {0x00, 0xC0, 0xE0, 0xF0};
    std::string bytes(1, static_cast<char>(lead[more] | point >> 6 * more));
    while (more--) bytes += static_cast<char>(0x80 | (point >> 6 * more & 0x3F));
    return bytes;
  }
};
