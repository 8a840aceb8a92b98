// Turn an exception into a status and a one-line reason.
#pragma once

#include <exception>
#include <optional>
#include <stdexcept>
#include <string>

namespace harness {

// A cause that we understand, in words meant for the user.
struct Refusal : std::runtime_error {
  Refusal(std::string its_status, const std::string& reason, std::optional<std::string> its_remedy)
      : runtime_error(reason), status(std::move(its_status)), remedy(std::move(its_remedy)) {}

  std::string status;
  std::optional<std::string> remedy;
};

Refusal unavailable(const std::string& reason, std::optional<std::string> remedy = {});
Refusal unsupported(const std::string& reason, std::optional<std::string> remedy = {});
Refusal describe(const std::exception& error);

std::string one_line(const std::string& message);
// The first group of the pattern's first match.
std::optional<std::string> search(const char* pattern, const std::string& message);

}  // namespace harness
