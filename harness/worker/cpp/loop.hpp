// The timing loop: the one place where C++ reads a clock around an inference.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <vector>

#include "backend.hpp"

namespace harness {

using Nanoseconds = std::int64_t;

inline Nanoseconds now() {
  const auto elapsed = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(elapsed).count();
}

// Times cycles: one run of each group of inputs, in order. Most jobs have one group.
class Loop {
 public:
  Loop(const Job& job, std::unique_ptr<Request> request, std::vector<Tensors>& groups);

  // Runs untimed for `warmup`, then times `cycles` cycles with no pause in between.
  void run(std::size_t cycles, Nanoseconds warmup);
  void repeat_first_cycle();
  Nanoseconds last_cycle() const;
  // Each group's outputs. Runtimes reuse buffers, so all but the last are computed again.
  std::vector<Tensors> outputs();

  std::vector<Nanoseconds> total_ns;
  std::vector<Nanoseconds> execute_ns;

 private:
  std::unique_ptr<Request> request_;
  std::vector<Tensors>& groups_;
  bool full_;
  bool refill_;
  std::size_t next_ = 0;
};

// One run, untimed.
Tensors infer(Request& request, Tensors& inputs);

}  // namespace harness
