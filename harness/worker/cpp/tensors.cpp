#include "tensors.hpp"

#include <fstream>
#include <stdexcept>

namespace harness {
namespace {

Tensor read_tensor(const Json& description) {
  Tensor tensor{description["name"].text(), description["dtype"].text(), shape_of(description)};
  const auto file = std::filesystem::u8path(description["file"].text());
  if (tensor.dtype == "string") {
    const Json strings = read_json(file);
    for (const Json& item : strings.items()) tensor.strings.push_back(item.text());
  } else {
    tensor.bytes = read_file(file);
  }
  return tensor;
}

// NumPy has no bfloat16, which is the upper half of a float32.
void widen_bfloat16(Tensor& tensor) {
  std::vector<char> wide(2 * tensor.bytes.size());
  for (std::size_t i = 0; i < tensor.bytes.size(); ++i) {
    wide[i / 2 * 4 + 2 + i % 2] = tensor.bytes[i];
  }
  tensor.bytes = std::move(wide);
  tensor.dtype = "float32";
}

}  // namespace

std::size_t element_count(const Shape& shape) {
  std::size_t count = 1;
  for (const auto size : shape) count *= static_cast<std::size_t>(size);
  return count;
}

Shape shape_of(const Json& description) {
  Shape shape;
  for (const Json& size : description["shape"].items()) shape.push_back(size.integer());
  return shape;
}

Tensors read_group(const Json& descriptions) {
  Tensors group;
  for (const Json& description : descriptions.items()) group.push_back(read_tensor(description));
  return group;
}

Json write_tensor(Tensor tensor, const std::filesystem::path& file) {
  if (tensor.dtype == "bfloat16") widen_bfloat16(tensor);
  if (tensor.dtype == "string") {
    const std::string text = Json(tensor.strings).dump();
    tensor.bytes.assign(text.begin(), text.end());
  }
  write_file(file, tensor.bytes.data(), tensor.bytes.size());
  return Json::object({{"name", tensor.name},
                       {"dtype", tensor.dtype},
                       {"shape", tensor.shape},
                       {"file", file.filename().u8string()}});
}

std::vector<char> read_file(const std::filesystem::path& file) {
  std::vector<char> bytes(std::filesystem::file_size(file));
  std::ifstream stream(file, std::ios::binary);
  if (!stream.read(bytes.data(), static_cast<std::streamsize>(bytes.size()))) {
    throw std::runtime_error("cannot read " + file.u8string());
  }
  return bytes;
}

Json read_json(const std::filesystem::path& file) {
  const auto bytes = read_file(file);
  return Json::parse({bytes.data(), bytes.size()});
}

void write_file(const std::filesystem::path& file, const void* data, std::size_t size) {
  std::ofstream stream(file, std::ios::binary);
  if (!stream.write(static_cast<const char*>(data), static_cast<std::streamsize>(size)).flush()) {
    throw std::runtime_error("cannot write " + file.u8string());
  }
}

}  // namespace harness
