// As much JSON as the protocol needs, so that building a host takes no library.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace harness {

class Json {
 public:
  Json() = default;
  Json(std::string text) : kind_(Kind::String), text_(std::move(text)) {}
  Json(const char* text) : Json(std::string(text)) {}
  template <class Number, std::enable_if_t<std::is_arithmetic_v<Number>, int> = 0>
  Json(Number number) : kind_(Kind::Number), text_(std::to_string(number)) {}
  template <class Item>
  Json(const std::vector<Item>& items) : kind_(Kind::Array), items_(items.begin(), items.end()) {}
  template <class Value>
  Json(const std::optional<Value>& value) : Json(value ? Json(*value) : Json()) {}

  static Json object(const std::vector<std::pair<std::string, Json>>& fields = {});
  static Json parse(std::string_view source);

  bool is_null() const { return kind_ == Kind::Null; }
  bool is_boolean() const { return kind_ == Kind::Boolean; }
  bool is_truthy() const;
  // A string's content, or a number or Boolean as it was written.
  const std::string& text() const { return text_; }
  std::int64_t integer() const { return std::stoll(text_); }
  const std::vector<Json>& items() const { return items_; }
  const std::vector<std::string>& keys() const { return keys_; }
  // Null where the key is missing.
  const Json& operator[](std::string_view key) const;

  void add(std::string key, Json value);
  // One line of ASCII.
  std::string dump() const;

 private:
  enum class Kind { Null, Boolean, Number, String, Array, Object };
  class Parser;

  Kind kind_ = Kind::Null;
  std::string text_;
  std::vector<std::string> keys_;  // of an object, whose values are `items_`
  std::vector<Json> items_;
};

}  // namespace harness
