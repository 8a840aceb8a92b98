// Between the protocol's tensors and ONNX Runtime's values.
#pragma once

#include <string>

#include <onnxruntime_cxx_api.h>

#include "tensors.hpp"

namespace harness {

// Shares the tensor's memory, unless it holds strings.
Ort::Value to_value(Tensor& tensor);
// Appends a copy of each tensor in the value, which may be a sequence or a list of maps.
void flatten(const std::string& name, const Ort::Value& value, Tensors& into);

}  // namespace harness
