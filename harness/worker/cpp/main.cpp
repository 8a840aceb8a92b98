// The `measure` task: load and prepare a model, then run it as the orchestrator commands.
// Started as `host JOB_FOLDER`. It follows harness/worker/measure.py step by step.

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "channel.hpp"
#include "closed_loop.hpp"
#include "loop.hpp"
#include "system.hpp"

namespace harness {
namespace {

namespace fs = std::filesystem;

class Trial {
 public:
  void perform(const fs::path& program, const fs::path& folder) {
    const Job& job = job_.emplace(folder);
    if (job.runtime != BACKEND_RUNTIME) {
      throw unsupported("this C++ host was built for " BACKEND_RUNTIME ", not " + job.runtime);
    }
    timed("import", "baseline", [&] {
      const Library plugin(fs::absolute(program).replace_filename(BACKEND_FILE));
      backend_.reset(plugin.function<CreateBackend>("create_backend")(job));
    });
    timed("load", "load", [&] { backend_->load(); });
    std::unique_ptr<Request> request;
    timed("prepare", "prepare", [&] {
      backend_->prepare();
      request = backend_->request();
    });

    for (const Json& group : job.groups.items()) groups_.push_back(read_group(group));
    loop_.emplace(job, std::move(request), groups_);
    announce("first_run");
    loop_->run(1, 0);
    phases_ns_.add("first_run", loop_->total_ns.at(0));
    send_event("ready", {{"cycle_ns", loop_->last_cycle()}});

    announce("execute");
    if (!take_turns()) return;
    const Resident memory = resident();
    rss_bytes_.add("execute", memory.now);
    rss_bytes_.add("peak", memory.peak);

    announce("finish");
    send_result();

    announce("check");
    while (next_command()) {  // each is `infer`
      Tensors inputs = read_group(read_json(job.folder / "batch.json"));
      send_event("outputs", {{"outputs", write(infer(*backend_->request(), inputs), "batch")}});
    }
  }

  Refusal explain(const std::exception& error) const {
    const Refusal described = describe(error);
    if (described.status != "failed" || !backend_) return described;
    return backend_->explain(error).value_or(described);
  }

 private:
  template <class Step>
  void timed(const char* phase, const char* memory_name, const Step& step) {
    announce(phase);
    const Nanoseconds start = now();
    step();
    phases_ns_.add(phase, now() - start);
    rss_bytes_.add(memory_name, resident().now);
  }

  // False when the orchestrator is gone.
  bool take_turns() {
    while (const auto command = next_command()) {
      if (command->name == "finish") return true;
      if (command->name != "run") {
        throw unsupported("the C++ host has no command `" + command->name + "`");
      }
      if (job_->closed_loop) {
        clients_.emplace(*job_, *backend_, groups_).serve(command->amount, command->warmup_ns);
      } else {
        loop_->run(static_cast<std::size_t>(command->amount), command->warmup_ns);
      }
      send_event("turn", {{"cycle_ns", loop_->last_cycle()}, {"rss", resident().now}});
    }
    return false;
  }

  void write_samples(const char* name, const std::vector<Nanoseconds>& samples) const {
    write_file(job_->folder / name, samples.data(), samples.size() * sizeof(Nanoseconds));
  }

  std::vector<Json> write(Tensors outputs, const std::string& stem) const {
    std::vector<Json> written;
    for (Tensor& output : outputs) {
      const auto name = "output-" + stem + "-" + std::to_string(written.size()) + ".bin";
      written.push_back(write_tensor(std::move(output), job_->folder / name));
    }
    return written;
  }

  std::vector<Json> write_outputs(Loop& loop) const {
    std::vector<Json> groups;
    for (Tensors& outputs : loop.outputs()) {
      groups.emplace_back(write(std::move(outputs), std::to_string(groups.size())));
    }
    return groups;
  }

  void send_result() {
    const Actual actual = backend_->actual();
    write_samples("samples.bin", clients_ ? clients_->total_ns : loop_->total_ns);
    if (!clients_ && !std::count(actual.combined.begin(), actual.combined.end(), "io")) {
      write_samples("execute.bin", loop_->execute_ns);
    }
    Json cpu_operators = Json::object();
    for (const auto& [type, count] : actual.cpu_operators) cpu_operators.add(type, count);
    send_event("result", {{"phases_ns", phases_ns_},
                          {"rss_bytes", rss_bytes_},
                          {"requests_per_s", clients_ ? Json(clients_->requests_per_s) : Json()},
                          {"outputs", write_outputs(clients_ ? clients_->loops.back() : *loop_)},
                          {"actual", Json::object({{"device", actual.device},
                                                   {"precision", actual.precision},
                                                   {"threads", actual.threads},
                                                   {"device_name", actual.device_name},
                                                   {"default_precision", actual.default_precision},
                                                   {"cpu_operators", cpu_operators},
                                                   {"host", "cpp"},
                                                   {"version", actual.version}})},
                          {"combined", actual.combined},
                          {"device_memory_bytes", actual.device_memory_bytes}});
  }

  std::optional<Job> job_;
  std::unique_ptr<Backend> backend_;
  std::vector<Tensors> groups_;
  std::optional<Loop> loop_;
  std::optional<Clients> clients_;
  Json phases_ns_ = Json::object();
  Json rss_bytes_ = Json::object();
};

int work(const std::vector<fs::path>& arguments) {
  if (arguments.size() != 2) {
    std::cerr << "usage: host JOB_FOLDER\n";
    return 2;
  }
  announce_start();
  Trial trial;
  try {
    trial.perform(arguments[0], arguments[1]);
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << error.what() << std::endl;
    const Refusal refusal = trial.explain(error);
    send_event(
        "error",
        {{"status", refusal.status}, {"reason", refusal.what()}, {"remedy", refusal.remedy}});
    return EXIT_FAILURE;
  }
}

}  // namespace
}  // namespace harness

#if defined(_WIN32)
int wmain(int count, wchar_t** arguments) {  // narrow arguments would lose accents
#else
int main(int count, char** arguments) {
#endif
  return harness::work(std::vector<std::filesystem::path>(arguments, arguments + count));
}
