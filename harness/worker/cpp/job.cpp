#include "job.hpp"

#include <set>

#include "failures.hpp"
#include "tensors.hpp"

namespace harness {
namespace {

std::string text_or(const Json& value, const char* fallback) {
  return value.is_null() ? fallback : value.text();
}

int number_or(const Json& value, int fallback) {
  return value.is_null() ? fallback : static_cast<int>(value.integer());
}

void refuse_the_unknown(const Json& job) {
  const std::set<std::string> known = {"task",  "runtime",  "package",  "backend",
                                       "mount", "settings", "scenario", "mode",
                                       "runs",  "model",    "groups"};
  for (const auto& key : job.keys()) {
    if (!known.count(key) && job[key].is_truthy()) {
      throw unsupported("the C++ host has no setting `" + key + "`");
    }
  }
  if (const auto& task = job["task"].text(); task != "measure") {
    throw unsupported("the C++ host has no task `" + task + "`");
  }
  if (const auto& name = job["scenario"]["name"].text();
      name != "single_stream" && name != "closed_loop") {
    throw unsupported("the C++ host has no scenario `" + name + "`", "use `host: python`");
  }
  if (const auto mode = text_or(job["mode"], "full"); mode != "full" && mode != "inference_only") {
    throw unsupported("the C++ host has no mode `" + mode + "`");
  }
}

}  // namespace

Job::Job(const std::filesystem::path& its_folder) : folder(its_folder) {
  const Json job = read_json(folder / "job.json");
  refuse_the_unknown(job);
  runtime = job["runtime"].text();
  settings = job["settings"];
  closed_loop = job["scenario"]["name"].text() == "closed_loop";
  concurrency = number_or(job["scenario"]["concurrency"], 1);
  inference_only = job["mode"].text() == "inference_only";
  runs = static_cast<std::size_t>(number_or(job["runs"], 1));
  model = std::filesystem::u8path(job["model"]["path"].text());
  model_precision = text_or(job["model"]["precision"], "fp32");
  dims = job["model"]["dims"];
  shapes = job["model"]["shapes"];
  groups = job["groups"];
}

}  // namespace harness
