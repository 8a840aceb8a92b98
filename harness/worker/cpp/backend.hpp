// What every runtime must offer. A backend never reads a clock.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "failures.hpp"
#include "job.hpp"
#include "tensors.hpp"

namespace harness {

// What the runtime says that it used. Empty where it will not say.
struct Actual {
  std::string version;
  std::string device;
  std::optional<std::string> precision;
  std::optional<int> threads;
  std::optional<std::string> device_name;
  std::optional<std::string> default_precision;  // what the runtime would have chosen by itself
  std::map<std::string, int> cpu_operators;      // left behind by an accelerator
  std::vector<std::string> combined;  // done in another call: "prepare" in load, "io" in execute
  std::optional<std::uint64_t> device_memory_bytes;
};

// The state of one request in flight. Several may run at once, each on its own thread.
class Request {
 public:
  virtual ~Request() = default;
  // Returns only when the inputs are on the device. They outlive the request.
  virtual void set_inputs(Tensors& inputs) = 0;
  // Returns only when the device has finished.
  virtual void execute() = 0;
  // Brings the outputs to host memory, in the runtime's own containers.
  virtual void get_outputs() = 0;
  // Frees them. Never timed.
  virtual void drop_outputs() = 0;
  // Puts back whatever a run of a stateful model changes. Never timed.
  virtual void reset_state() {}
  // Copies and flattens what `get_outputs` brought. Never timed.
  virtual Tensors named_outputs() = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;
  virtual void load() = 0;
  virtual void prepare() = 0;
  virtual std::unique_ptr<Request> request() = 0;
  virtual Actual actual() = 0;
  // Recognises one of the runtime's own errors.
  virtual std::optional<Refusal> explain(const std::exception& error) const = 0;
};

// What a backend's module exports as `create_backend`. The caller owns the result.
using CreateBackend = Backend*(const Job& job);

}  // namespace harness

#if defined(_WIN32)
#define HARNESS_EXPORT extern "C" __declspec(dllexport)
#else
#define HARNESS_EXPORT extern "C"
#endif
