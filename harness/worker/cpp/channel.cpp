#include "channel.hpp"

#include <iostream>
#include <sstream>

#if defined(_WIN32)
#include <process.h>
#define getpid _getpid
#else
#include <unistd.h>
#endif

namespace harness {

void send_event(const char* event, std::vector<std::pair<std::string, Json>> fields) {
  fields.emplace(fields.begin(), "event", event);
  // The first newline ends whatever a runtime has half printed.
  std::cout << '\n' + Json::object(fields).dump() + '\n' << std::flush;
}

void announce_start() { send_event("started", {{"pid", getpid()}}); }

void announce(const char* phase) { send_event("phase", {{"name", phase}}); }

std::optional<Command> next_command() {
  for (std::string line; std::getline(std::cin, line);) {
    Command command;
    std::istringstream words(line);
    words >> command.name >> command.amount >> command.warmup_ns;
    if (!command.name.empty()) return command;
  }
  return std::nullopt;
}

}  // namespace harness
