#include "loop.hpp"

#include <algorithm>
#include <stdexcept>

namespace harness {

Loop::Loop(const Job& job, std::unique_ptr<Request> request, std::vector<Tensors>& groups)
    : total_ns(job.runs * groups.size()),  // allocated up front, so that no run pays for growth
      execute_ns(total_ns.size()),
      request_(std::move(request)),
      groups_(groups),
      full_(!job.inference_only),
      refill_(full_ || groups.size() > 1) {
  if (!refill_) request_->set_inputs(groups_.at(0));
}

void Loop::run(std::size_t cycles, Nanoseconds warmup) {
  const std::size_t last = next_ + cycles * groups_.size();
  if (last > total_ns.size()) throw std::out_of_range("more runs were asked for than the job has");
  const Nanoseconds warm = now() + warmup;
  int before = 0, after = 0;  // warm-up cycles, around its deadline
  while (next_ < last) {
    // The deadline may pass while we are descheduled, so a short run is repeated a few times more.
    const bool early = now() < warm;
    const bool warming_up = early || after < std::min(32, before / 16);
    if (warming_up) ++(early ? before : after);
    for (Tensors& inputs : groups_) {
      request_->drop_outputs();
      request_->reset_state();
      const Nanoseconds start = now();
      if (refill_) request_->set_inputs(inputs);
      const Nanoseconds filled = now();
      request_->execute();
      const Nanoseconds executed = now();
      if (full_) request_->get_outputs();
      total_ns[next_] = full_ ? now() - start : executed - filled;
      execute_ns[next_++] = executed - filled;
    }
    // The same code, so equally warm; the next cycle overwrites these samples.
    if (warming_up) next_ -= groups_.size();
  }
}

void Loop::repeat_first_cycle() {
  next_ = 0;
  run(1, 0);
}

Nanoseconds Loop::last_cycle() const {
  Nanoseconds sum = 0;
  for (std::size_t slot = next_ - groups_.size(); slot < next_; ++slot) sum += total_ns[slot];
  return sum;
}

std::vector<Tensors> Loop::outputs() {
  std::vector<Tensors> by_group(groups_.size());
  if (!full_) request_->get_outputs();
  by_group.back() = request_->named_outputs();
  for (std::size_t group = 0; group + 1 < groups_.size(); ++group) {
    by_group[group] = infer(*request_, groups_[group]);
  }
  return by_group;
}

Tensors infer(Request& request, Tensors& inputs) {
  request.drop_outputs();
  request.reset_state();
  request.set_inputs(inputs);
  request.execute();
  request.get_outputs();
  return request.named_outputs();
}

}  // namespace harness
