#include "closed_loop.hpp"

#include <atomic>
#include <future>

namespace harness {
namespace {

struct Served {
  std::vector<Nanoseconds> latencies;
  Nanoseconds elapsed = 0;
};

Served keep_busy(Loop& loop, Nanoseconds begin, Nanoseconds duration) {
  Served served;
  while (now() < begin) loop.repeat_first_cycle();
  const Nanoseconds start = now();
  do {
    loop.repeat_first_cycle();
    served.latencies.insert(served.latencies.end(), loop.total_ns.begin(), loop.total_ns.end());
    served.elapsed = now() - start;
  } while (start + served.elapsed < begin + duration);
  return served;
}

}  // namespace

Clients::Clients(const Job& job, Backend& backend, std::vector<Tensors>& groups) {
  Job one_cycle = job;
  one_cycle.runs = 1;
  for (int i = 0; i < job.concurrency; ++i)
    loops.emplace_back(one_cycle, backend.request(), groups);
}

void Clients::serve(Nanoseconds duration, Nanoseconds warmup) {
  const Nanoseconds begin = now() + warmup;
  std::atomic<std::size_t> finished{0};
  const auto client = [&](Loop* loop) {
    try {
      Served served = keep_busy(*loop, begin, duration);
      // Stay in flight, or the others' last requests would see an emptier machine.
      for (++finished; finished < loops.size();) loop->repeat_first_cycle();
      return served;
    } catch (...) {
      ++finished;
      throw;
    }
  };

  std::vector<std::future<Served>> running;
  try {
    for (Loop& loop : loops) running.push_back(std::async(std::launch::async, client, &loop));
  } catch (...) {
    finished = loops.size();  // no more threads: release those that did start
    throw;
  }
  for (auto& future : running) {
    const Served served = future.get();
    total_ns.insert(total_ns.end(), served.latencies.begin(), served.latencies.end());
    requests_per_s +=
        static_cast<double>(served.latencies.size()) / static_cast<double>(served.elapsed) * 1e9;
  }
}

}  // namespace harness
