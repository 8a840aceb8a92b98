#include "failures.hpp"

#include <regex>

namespace harness {
namespace {

// Keeps both ends: the cause is as often last as first.
std::string shortened(const std::string& text, std::size_t longest) {
  if (text.size() <= longest) return text;
  return text.substr(0, longest / 2) + " ... " + text.substr(text.size() - longest / 2);
}

constexpr std::size_t kLongestReason = 400;
constexpr std::size_t kLongestSearched = 4000;  // std::regex recurses once a character

}  // namespace

Refusal unavailable(const std::string& reason, std::optional<std::string> remedy) {
  return {"unavailable", reason, std::move(remedy)};
}

Refusal unsupported(const std::string& reason, std::optional<std::string> remedy) {
  return {"unsupported", reason, std::move(remedy)};
}

Refusal describe(const std::exception& error) {
  if (const auto* refusal = dynamic_cast<const Refusal*>(&error)) return *refusal;
  const std::regex out_of_memory(
      "out of memory|can't allocate memory|cannot allocate memory|failed to allocate"
      "|bad_alloc|bad allocation|not enough memory|E_OUTOFMEMORY|ALLOC_FAILED",
      std::regex::icase);
  const bool exhausted = std::regex_search(error.what(), out_of_memory);
  return {exhausted ? "out_of_memory" : "failed", one_line(error.what()), std::nullopt};
}

std::string one_line(const std::string& message) {
  const std::regex source_locations(
      R"(Exception from \S+|Check '.*?' failed at \S+)"
      R"(|\S+\.(?:cc|h|cpp|cu):\d+ .*?\)(?: const)? (?=\[with|[A-Za-z(])(?:\[with .*?\] )?)");
  auto text = std::regex_replace(shortened(message, kLongestSearched), source_locations, "");
  text = std::regex_replace(text, std::regex(R"(\s+)"), " ");
  text.erase(text.find_last_not_of(' ') + 1);
  text.erase(0, text.find_first_not_of(' '));
  return shortened(text, kLongestReason);
}

std::optional<std::string> search(const char* pattern, const std::string& message) {
  const std::string text = shortened(message, kLongestSearched);
  std::smatch match;
  if (!std::regex_search(text, match, std::regex(pattern))) return std::nullopt;
  return match.str(1);
}

}  // namespace harness
