// Tensors on disk: raw little-endian numbers in row-major order, or a JSON list of strings.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "json.hpp"

namespace harness {

using Shape = std::vector<std::int64_t>;

struct Tensor {
  std::string name;
  std::string dtype;  // as NumPy names it, or "bfloat16" or "string"
  Shape shape;
  std::vector<char> bytes = {};
  std::vector<std::string> strings = {};
};

using Tensors = std::vector<Tensor>;

std::size_t element_count(const Shape& shape);
Shape shape_of(const Json& description);
Tensors read_group(const Json& descriptions);
// Returns the tensor's description, whose `file` is relative to the folder it lies in.
Json write_tensor(Tensor tensor, const std::filesystem::path& file);

std::vector<char> read_file(const std::filesystem::path& file);
Json read_json(const std::filesystem::path& file);
void write_file(const std::filesystem::path& file, const void* data, std::size_t size);

}  // namespace harness
