// `job.json`: everything that a worker is told. docs/architecture.md describes the fields.
#pragma once

#include <filesystem>
#include <string>

#include "json.hpp"

namespace harness {

struct Job {
  // Refuses a task, scenario, mode or field that it does not know.
  explicit Job(const std::filesystem::path& its_folder);

  std::filesystem::path folder;
  std::string runtime;
  Json settings;  // the runtime's own, resolved: a backend applies them and decides nothing
  bool closed_loop;  // or else single stream
  int concurrency;
  bool inference_only;
  std::size_t runs;
  std::filesystem::path model;
  std::string model_precision;
  Json dims;
  Json shapes;  // by input, with -1 on the axes that differ between groups
  Json groups;
};

}  // namespace harness
