#include "ort_values.hpp"

#include <iterator>

#include "failures.hpp"

namespace harness {
namespace {

struct ElementType {
  const char* dtype;
  std::size_t size;
};

// In ONNX's numbering, from 1.
constexpr ElementType kElementTypes[] = {
    {"float32", 4}, {"uint8", 1},     {"int8", 1},        {"uint16", 2},
    {"int16", 2},   {"int32", 4},     {"int64", 8},       {"string", 0},
    {"bool", 1},    {"float16", 2},   {"float64", 8},     {"uint32", 4},
    {"uint64", 8},  {"complex64", 8}, {"complex128", 16}, {"bfloat16", 2}};

ONNXTensorElementDataType onnx_type(const Tensor& tensor) {
  for (std::size_t i = 0; i < std::size(kElementTypes); ++i) {
    if (tensor.dtype == kElementTypes[i].dtype) return ONNXTensorElementDataType(i + 1);
  }
  throw unsupported("the C++ host cannot feed " + tensor.dtype + " to input " + tensor.name);
}

Tensor copy_of(const std::string& name, const Ort::Value& value) {
  const auto info = value.GetTensorTypeAndShapeInfo();
  const auto number = static_cast<std::size_t>(info.GetElementType());
  if (number < 1 || number > std::size(kElementTypes)) {
    throw unsupported("the C++ host cannot read output " + name + ", of ONNX element type " +
                      std::to_string(number));
  }
  const ElementType& type = kElementTypes[number - 1];
  Tensor tensor{name, type.dtype, info.GetShape()};
  const std::size_t count = element_count(tensor.shape);
  if (tensor.dtype == "string") {
    for (std::size_t i = 0; i < count; ++i) {
      std::string& text = tensor.strings.emplace_back(value.GetStringTensorElementLength(i), '\0');
      value.GetStringTensorElement(text.size(), i, text.data());
    }
  } else if (count) {
    const char* data = value.GetTensorData<char>();
    tensor.bytes.assign(data, data + count * type.size);
  }
  return tensor;
}

Ort::Value item_of(const Ort::Value& container, std::size_t index) {
  return container.GetValue(static_cast<int>(index), Ort::AllocatorWithDefaultOptions());
}

ONNXType kind_of(const Ort::Value& value) {
  ONNXType kind = ONNX_TYPE_UNKNOWN;
  Ort::ThrowOnError(Ort::GetApi().GetValueType(value, &kind));
  return kind;
}

// A classifier's list of {label: score} becomes one tensor of scores, in the labels' order.
Tensor maps_as_rows(const std::string& name, const Ort::Value& maps) {
  constexpr std::size_t scores = 1;  // item 0 of a map is its labels
  Tensor rows = copy_of(name, item_of(item_of(maps, 0), scores));
  for (std::size_t i = 1; i < maps.GetCount(); ++i) {
    const Tensor row = copy_of(name, item_of(item_of(maps, i), scores));
    rows.bytes.insert(rows.bytes.end(), row.bytes.begin(), row.bytes.end());
  }
  rows.shape.insert(rows.shape.begin(), static_cast<std::int64_t>(maps.GetCount()));
  return rows;
}

}  // namespace

Ort::Value to_value(Tensor& tensor) {
  const auto type = onnx_type(tensor);
  const Shape& shape = tensor.shape;
  if (!tensor.bytes.empty()) {
    const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
    return Ort::Value::CreateTensor(memory, tensor.bytes.data(), tensor.bytes.size(), shape.data(),
                                    shape.size(), type);
  }
  auto value = Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(),
                                        shape.size(), type);
  for (std::size_t i = 0; i < tensor.strings.size(); ++i) {
    value.FillStringTensorElement(tensor.strings[i].c_str(), i);
  }
  return value;
}

void flatten(const std::string& name, const Ort::Value& value, Tensors& into) {
  if (!static_cast<const OrtValue*>(value) || !value.HasValue()) return;  // an empty optional
  if (value.IsTensor()) {
    into.push_back(copy_of(name, value));
  } else if (kind_of(value) != ONNX_TYPE_SEQUENCE) {
    throw unsupported("the C++ host cannot read output " + name + ": not a tensor or a sequence");
  } else if (value.GetCount() && kind_of(item_of(value, 0)) == ONNX_TYPE_MAP) {
    into.push_back(maps_as_rows(name, value));
  } else {
    for (std::size_t i = 0; i < value.GetCount(); ++i) {
      flatten(name + "." + std::to_string(i), item_of(value, i), into);
    }
  }
}

}  // namespace harness
