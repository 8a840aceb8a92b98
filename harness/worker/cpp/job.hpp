// `job.json`: everything that a worker is told. docs/architecture.md describes the fields.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "json.hpp"
#include "tensors.hpp"

namespace harness {

struct Job {
  // Refuses a task, mode or setting that it does not know.
  explicit Job(const std::filesystem::path& its_folder);

  // Each input's shape, with -1 on the axes that differ between groups.
  std::map<std::string, Shape> input_shapes() const;

  std::filesystem::path folder;
  std::string runtime;
  std::string device;
  int index;
  std::string precision;
  std::optional<int> threads;
  int concurrency;
  Json options;
  bool inference_only;
  std::size_t runs;
  std::filesystem::path model;
  std::string model_precision;
  Json dims;
  Json groups;
};

}  // namespace harness
