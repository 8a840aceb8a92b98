#include "job.hpp"

#include <set>

#include "failures.hpp"

namespace harness {
namespace {

std::string text_or(const Json& value, const char* fallback) {
  return value.is_null() ? fallback : value.text();
}

int number_or(const Json& value, int fallback) {
  return value.is_null() ? fallback : static_cast<int>(value.integer());
}

void refuse_the_unknown(const Json& job) {
  const std::set<std::string> known = {"task",    "runtime",     "device",  "index", "precision",
                                       "threads", "concurrency", "options", "mode",  "runs",
                                       "model",   "dims",        "groups"};
  for (const auto& key : job.keys()) {
    if (!known.count(key) && job[key].is_truthy()) {
      throw unsupported("the C++ host has no setting `" + key + "`");
    }
  }
  if (const auto& task = job["task"].text(); task != "measure") {
    throw unsupported("the C++ host has no task `" + task + "`");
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
  device = text_or(job["device"], "cpu");
  index = number_or(job["index"], 0);
  precision = text_or(job["precision"], "fp32");
  if (job["threads"].is_truthy()) threads = number_or(job["threads"], 0);
  concurrency = number_or(job["concurrency"], 1);
  options = job["options"];
  inference_only = job["mode"].text() == "inference_only";
  runs = static_cast<std::size_t>(number_or(job["runs"], 1));
  model = std::filesystem::u8path(job["model"]["path"].text());
  model_precision = text_or(job["model"]["precision"], "fp32");
  dims = job["dims"];
  groups = job["groups"];
}

std::map<std::string, Shape> Job::input_shapes() const {
  std::map<std::string, Shape> shapes;
  for (const Json& group : groups.items()) {
    for (const Json& tensor : group.items()) {
      const Shape shape = shape_of(tensor);
      Shape& common = shapes.try_emplace(tensor["name"].text(), shape).first->second;
      for (std::size_t axis = 0; axis < common.size(); ++axis) {
        if (common[axis] != shape.at(axis)) common[axis] = -1;
      }
    }
  }
  return shapes;
}

}  // namespace harness
