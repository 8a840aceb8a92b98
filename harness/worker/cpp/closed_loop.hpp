// A closed loop: keep a number of requests in flight for a stated time.
#pragma once

#include <vector>

#include "loop.hpp"

namespace harness {

// A closed loop: each client, on its own thread, sends a request when its last has returned.
struct Clients {
  Clients(const Job& job, Backend& backend, std::vector<Tensors>& groups);
  void serve(Nanoseconds duration, Nanoseconds warmup);

  std::vector<Loop> loops;
  std::vector<Nanoseconds> total_ns;
  double requests_per_s = 0;
};

}  // namespace harness
