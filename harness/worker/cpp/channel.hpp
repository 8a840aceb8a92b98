// The worker's end of the protocol: commands on stdin, a line of JSON an event on stdout.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "json.hpp"

namespace harness {

struct Command {
  std::string name;
  std::int64_t amount = 0;  // cycles to run, or nanoseconds to serve
  std::int64_t warmup_ns = 0;
};

void send_event(const char* event, std::vector<std::pair<std::string, Json>> fields);
void announce_start();
// Names what comes next, so that even a crash or a hang is reported with its phase.
void announce(const char* phase);
// Empty when the orchestrator is gone.
std::optional<Command> next_command();

}  // namespace harness
