// Load the ONNX Runtime that HARNESS_ORT_LIBRARY names, and ask what its C++ API cannot.
#pragma once

#include <map>
#include <optional>
#include <string>

#include <onnxruntime_cxx_api.h>

namespace harness {

// Operator counts by provider and type.
using Placement = std::map<std::string, std::map<std::string, int>>;

class OrtLibrary {
 public:
  // Makes the `Ort` namespace usable. One build serves every release from its headers' onwards.
  explicit OrtLibrary(const std::string& device);

  std::string version() const { return base_->GetVersionString(); }
  // Empty before release 1.24.
  Placement placement(const OrtSession* session) const;

 private:
  const OrtApiBase* base_;
};

struct CudaGpu {
  std::string name;
  bool has_tf32;
};

// Asked of the driver, so CUDA_VISIBLE_DEVICES applies as it does to the runtime.
CudaGpu cuda_gpu(int index);

}  // namespace harness
