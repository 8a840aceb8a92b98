#include "ort_library.hpp"

#include <cstring>

#include "failures.hpp"
#include "system.hpp"

static_assert(ORT_API_VERSION >= 16,
              "the C++ host needs the headers of ONNX Runtime 1.16 or later");

namespace harness {
namespace {

// Release 1.24 appended these to the C API's table, in which nothing ever moves. Declaring them
// here lets a build on older headers see what an accelerator leaves to the CPU.
struct PlacementApi {
  static constexpr std::uint32_t kVersion = 24;
  static constexpr std::size_t kFirstSlot = 407;
  using GetList = OrtStatus*(ORT_API_CALL*)(const void*, const void* const**, std::size_t*);
  using GetText = OrtStatus*(ORT_API_CALL*)(const void*, const char**);

  GetList subgraphs;
  GetText provider;
  GetList nodes;
  GetText node_name;
  GetText node_domain;
  GetText node_type;
};

std::vector<const void*> list_of(PlacementApi::GetList get, const void* owner) {
  const void* const* items = nullptr;
  std::size_t count = 0;
  Ort::ThrowOnError(get(owner, &items, &count));
  return std::vector<const void*>(items, items + count);
}

std::string text_of(PlacementApi::GetText get, const void* owner) {
  const char* text = nullptr;
  Ort::ThrowOnError(get(owner, &text));
  return text;
}

}  // namespace

OrtLibrary::OrtLibrary(const std::string& device) {
  const auto file = path_from_environment("HARNESS_ORT_LIBRARY");
  if (!file) throw unavailable("HARNESS_ORT_LIBRARY does not name ONNX Runtime's library");
  // Windows has an older DirectML of its own, which would be found first.
  if (const auto directml = file->parent_path() / "DirectML.dll";
      device == "directml" && std::filesystem::exists(directml)) {
    const Library preloaded(directml);
  }
  base_ = Library(*file).function<const OrtApiBase*()>("OrtGetApiBase")();
  const OrtApi* api = base_->GetApi(ORT_API_VERSION);
  if (!api) {
    throw unavailable("the headers of ONNX Runtime 1." + std::to_string(ORT_API_VERSION) +
                          " are newer than its library, " + version(),
                      "set ONNXRUNTIME_ROOT to an unpacked release no newer than " + version());
  }
  Ort::InitApi(api);
}

Placement OrtLibrary::placement(const OrtSession* session) const {
  Placement counts;
  const auto* table = reinterpret_cast<const char*>(base_->GetApi(PlacementApi::kVersion));
  if (!table) return counts;
  PlacementApi api;
  std::memcpy(&api, table + PlacementApi::kFirstSlot * sizeof(void*), sizeof api);
  for (const void* subgraph : list_of(api.subgraphs, session)) {
    auto& types = counts[text_of(api.provider, subgraph)];
    for (const void* node : list_of(api.nodes, subgraph)) ++types[text_of(api.node_type, node)];
  }
  return counts;
}

CudaGpu cuda_gpu(int index) {
#if defined(_WIN32)
  const Library driver("nvcuda.dll");
#else
  const Library driver("libcuda.so.1");
#endif
  constexpr int compute_capability_major = 75, ampere = 8;
  int device = 0, major = 0;
  char name[256] = {};
  if (driver.function<int(unsigned)>("cuInit")(0) ||
      driver.function<int(int*, int)>("cuDeviceGet")(&device, index) ||
      driver.function<int(char*, int, int)>("cuDeviceGetName")(name, sizeof name, device) ||
      driver.function<int(int*, int, int)>("cuDeviceGetAttribute")(&major, compute_capability_major,
                                                                   device)) {
    throw unavailable("the NVIDIA driver has no GPU " + std::to_string(index));
  }
  return {name, major >= ampere};
}

}  // namespace harness
