#include "json.hpp"

#include <algorithm>
#include <cstdio>
#include <stdexcept>

namespace harness {
namespace {

void append_utf8(std::string& text, std::uint32_t code) {
  constexpr std::uint32_t leads[] = {0, 0xC0, 0xE0, 0xF0};
  int following = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>(leads[following] | code >> (6 * following));
  while (following--) text += static_cast<char>(0x80 | (code >> (6 * following) & 0x3F));
}

// Removes the first character. Runtimes' messages are not always valid UTF-8.
std::uint32_t take_utf8(std::string_view& text) {
  constexpr std::uint32_t replacement = 0xFFFD;
  std::uint32_t code = static_cast<unsigned char>(text.front());
  text.remove_prefix(1);
  if (code < 0x80) return code;
  if (code < 0xC2 || code > 0xF4) return replacement;
  int following = code < 0xE0 ? 1 : code < 0xF0 ? 2 : 3;
  for (code &= 0x3Fu >> following; following--; text.remove_prefix(1)) {
    if (text.empty() || (text.front() & 0xC0) != 0x80) return replacement;
    code = code << 6 | static_cast<std::uint32_t>(text.front() & 0x3F);
  }
  return code;
}

std::string escaped_unit(std::uint32_t unit) {
  char text[8];
  std::snprintf(text, sizeof text, "\\u%04x", unit & 0xFFFF);
  return text;
}

std::string in_quotes(std::string_view text) {
  std::string out = "\"";
  while (!text.empty()) {
    const std::uint32_t code = take_utf8(text);
    if (code >= 0x10000) {
      out += escaped_unit(0xD800 + ((code - 0x10000) >> 10));
      out += escaped_unit(0xDC00 + (code & 0x3FF));
    } else if (code < ' ' || code > '~') {
      out += escaped_unit(code);
    } else {
      if (code == '"' || code == '\\') out += '\\';
      out += static_cast<char>(code);
    }
  }
  return out + '"';
}

}  // namespace

class Json::Parser {
 public:
  explicit Parser(std::string_view source) : rest_(source) {}

  Json value() {
    Json json;
    if (accept('"')) return string_body();
    if (accept('[')) {
      json.kind_ = Kind::Array;
      while (!accept(']')) {
        if (!json.items_.empty()) expect(',');
        json.items_.push_back(value());
      }
    } else if (accept('{')) {
      json.kind_ = Kind::Object;
      while (!accept('}')) {
        if (!json.items_.empty()) expect(',');
        expect('"');
        json.keys_.push_back(string_body());
        expect(':');
        json.items_.push_back(value());
      }
    } else if (const auto word = take(rest_.find_first_of(",]} \t\r\n")); word != "null") {
      json.text_ = word;
      json.kind_ = word == "true" || word == "false" ? Kind::Boolean : Kind::Number;
      if (!json.is_boolean() && word.find_first_of("-0123456789") != 0) fail();
    }
    return json;
  }

 private:
  [[noreturn]] void fail() const {
    throw std::runtime_error("invalid JSON before '" + std::string(rest_.substr(0, 20)) + "'");
  }

  std::string_view take(std::size_t count) {
    if (rest_.empty()) fail();
    const auto taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  bool accept(char symbol) {
    take(rest_.find_first_not_of(" \t\r\n"));
    if (rest_.empty() || rest_.front() != symbol) return false;
    take(1);
    return true;
  }

  void expect(char symbol) {
    if (!accept(symbol)) fail();
  }

  std::uint32_t hex_unit() {
    return static_cast<std::uint32_t>(std::stoul(std::string(take(4)), nullptr, 16));
  }

  std::string string_body() {
    constexpr std::string_view letters = "bfnrt", controls = "\b\f\n\r\t";
    std::string text;
    for (char next; (next = take(1)[0]) != '"';) {
      if (next != '\\') {
        text += next;
      } else if ((next = take(1)[0]) != 'u') {
        const auto place = letters.find(next);
        text += place == letters.npos ? next : controls[place];
      } else {
        std::uint32_t code = hex_unit();
        if ((code & 0xFC00) == 0xD800 && rest_.substr(0, 2) == "\\u") {  // a surrogate pair
          take(2);
          code = 0x10000 + ((code & 0x3FF) << 10) + (hex_unit() & 0x3FF);
        }
        append_utf8(text, code);
      }
    }
    return text;
  }

  std::string_view rest_;
};

Json Json::parse(std::string_view source) { return Parser(source).value(); }

Json Json::object(const std::vector<std::pair<std::string, Json>>& fields) {
  Json json;
  json.kind_ = Kind::Object;
  for (const auto& [key, value] : fields) json.add(key, value);
  return json;
}

bool Json::is_truthy() const {
  if (kind_ == Kind::Boolean) return text_ == "true";
  if (kind_ == Kind::Number) return std::stod(text_) != 0;
  return !text_.empty() || !items_.empty();
}

const Json& Json::operator[](std::string_view key) const {
  static const Json null;
  const auto found = std::find(keys_.begin(), keys_.end(), key);
  return found == keys_.end() ? null : items_[static_cast<std::size_t>(found - keys_.begin())];
}

void Json::add(std::string key, Json value) {
  keys_.push_back(std::move(key));
  items_.push_back(std::move(value));
}

std::string Json::dump() const {
  if (kind_ == Kind::Null) return "null";
  if (kind_ == Kind::String) return in_quotes(text_);
  if (kind_ == Kind::Boolean || kind_ == Kind::Number) return text_;
  std::string body;
  for (std::size_t i = 0; i < items_.size(); ++i) {
    if (i) body += ", ";
    if (kind_ == Kind::Object) body += in_quotes(keys_[i]) + ": ";
    body += items_[i].dump();
  }
  return kind_ == Kind::Object ? '{' + body + '}' : '[' + body + ']';
}

}  // namespace harness
