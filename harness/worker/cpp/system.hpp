// What differs between operating systems.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace harness {

struct Resident {
  std::uint64_t now = 0;
  std::uint64_t peak = 0;
};

// This process's resident memory, in bytes.
Resident resident();

std::optional<std::filesystem::path> path_from_environment(const std::string& variable);

// A shared library, which stays loaded until the process ends.
class Library {
 public:
  explicit Library(const std::filesystem::path& file);

  template <class Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(symbol(name));
  }

 private:
  using Symbol = void (*)();
  Symbol symbol(const char* name) const;

  void* handle_;
};

}  // namespace harness
