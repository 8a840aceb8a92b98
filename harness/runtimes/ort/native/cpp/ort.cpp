// ONNX Runtime on the CPU, CUDA, DirectML and WebGPU.

#include <unordered_map>

#include "backend.hpp"
#include "ort_library.hpp"
#include "ort_values.hpp"

namespace harness {
namespace {

using Names = std::vector<const char*>;
using Settings = std::unordered_map<std::string, std::string>;

// The C API's own words for what the settings name as Python does.
const std::map<std::string, GraphOptimizationLevel> kLevels = {
    {"ORT_DISABLE_ALL", ORT_DISABLE_ALL},
    {"ORT_ENABLE_BASIC", ORT_ENABLE_BASIC},
    {"ORT_ENABLE_EXTENDED", ORT_ENABLE_EXTENDED},
    {"ORT_ENABLE_ALL", ORT_ENABLE_ALL}};

struct Provider {
  std::string device;
  const char* short_name;
  const char* memory;
};

const char* const kCpu = "CPUExecutionProvider";
const std::map<std::string, Provider> kProviders = {
    {kCpu, {"cpu", "CPU", "Cpu"}},
    {"CUDAExecutionProvider", {"cuda", "CUDA", "Cuda"}},
    {"DmlExecutionProvider", {"directml", "DML", "DML"}},
    {"WebGpuExecutionProvider", {"webgpu", "WebGPU", "WebGPU_Buffer"}}};

// `full` mode: one call copies the inputs, runs, and brings the outputs back.
class PlainRequest : public Request {
 public:
  PlainRequest(Ort::Session& session, const Names& output_names)
      : session_(session), output_names_(output_names) {
    for (std::size_t i = 0; i < output_names.size(); ++i) outputs_.emplace_back(nullptr);
  }

  void set_inputs(Tensors& inputs) override {
    feed_ = &feeds_[&inputs];
    if (!feed_->names.empty()) return;
    // Wrapping shares the tensor's memory, so a deployment does it once a buffer.
    for (Tensor& tensor : inputs) {
      feed_->names.push_back(tensor.name.c_str());
      feed_->values.push_back(to_value(tensor));
    }
  }

  void execute() override {
    session_.Run(run_options_, feed_->names.data(), feed_->values.data(), feed_->names.size(),
                 output_names_.data(), outputs_.data(), outputs_.size());
  }

  void get_outputs() override {}

  void drop_outputs() override {
    for (Ort::Value& output : outputs_) output = Ort::Value(nullptr);
  }

  Tensors named_outputs() override {
    Tensors named;
    for (std::size_t i = 0; i < outputs_.size(); ++i) flatten(output_names_[i], outputs_[i], named);
    return named;
  }

 protected:
  struct Feed {
    Names names;
    std::vector<Ort::Value> values;
  };

  Ort::Session& session_;
  const Names& output_names_;
  Ort::RunOptions run_options_;
  std::unordered_map<const Tensors*, Feed> feeds_;
  Feed* feed_ = nullptr;
  std::vector<Ort::Value> outputs_;
};

// `inference_only` mode: inputs and outputs stay on the device.
class BoundRequest : public PlainRequest {
 public:
  BoundRequest(Ort::Session& session, const Names& output_names, const Provider& provider,
               int device_id)
      : PlainRequest(session, output_names),
        binding_(session),
        memory_(provider.memory, OrtDeviceAllocator, device_id, OrtMemTypeDefault),
        on_cpu_(provider.device == "cpu") {}

  void set_inputs(Tensors& inputs) override {
    PlainRequest::set_inputs(inputs);
    for (std::size_t i = 0; i < feed_->names.size(); ++i) {
      binding_.BindInput(feed_->names[i], feed_->values[i]);  // copies to the device now
    }
    bind_outputs(memory_);
    binding_.SynchronizeInputs();
  }

  void execute() override {
    session_.Run(run_options_, binding_);
    if (!on_cpu_) binding_.SynchronizeOutputs();  // DirectML only submits the work
  }

  void get_outputs() override {
    if (!on_cpu_) {  // the API cannot copy a device's tensor, so one more run delivers it
      bind_outputs(Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault));
      execute();
    }
    outputs_ = binding_.GetOutputValues();
  }

 private:
  void bind_outputs(const Ort::MemoryInfo& memory) {
    binding_.ClearBoundOutputs();  // their shapes may change with the inputs'
    for (const char* name : output_names_) binding_.BindOutput(name, memory);
  }

  Ort::IoBinding binding_;
  Ort::MemoryInfo memory_;
  bool on_cpu_;
};

class OnnxRuntime : public Backend {
 public:
  explicit OnnxRuntime(const Job& job)
      : job_(job),
        name_(job.settings["providers"].items().at(0)["name"].text()),
        provider_options_(job.settings["providers"].items().at(0)["options"]),
        provider_(kProviders.at(name_)),
        library_(provider_.device) {
    environment_.DisableTelemetryEvents();  // Windows builds ignore ORT_DISABLE_TELEMETRY
  }

  void load() override {
    session_ = Ort::Session(environment_, job_.model.c_str(), session_options());
    if (name_ != kCpu) placement_ = library_.placement(session_);
    if (!placement_.empty() && !placement_.count(name_)) {
      std::string types;
      for (const auto& left : placement_.begin()->second) types += " " + left.first;
      throw unsupported(name_ +
                        " reports none of this model's operators; on the CPU are" + types);
    }
  }

  void prepare() override {
    for (std::size_t i = 0; i < session_.GetInputCount(); ++i) {
      check_binding(session_.GetInputTypeInfo(i));
    }
    for (std::size_t i = 0; i < session_.GetOutputCount(); ++i) {
      check_binding(session_.GetOutputTypeInfo(i));
      owned_names_.push_back(session_.GetOutputNameAllocated(i, allocator_));
      output_names_.push_back(owned_names_.back().get());
    }
  }

  std::unique_ptr<Request> request() override {
    if (!job_.inference_only) return std::make_unique<PlainRequest>(session_, output_names_);
    const auto device_id = static_cast<int>(job_.settings["binding"]["device_id"].integer());
    return std::make_unique<BoundRequest>(session_, output_names_, provider_, device_id);
  }

  Actual actual() override {
    Actual used;
    used.version = library_.version();
    // It tells neither its threads nor its device, but a provider starts on the given one or fails.
    const Json& device_id = provider_options_["device_id"];
    const int index = device_id.is_null() ? 0 : std::stoi(device_id.text());
    used.device = name_ == kCpu ? "cpu" : provider_.device + ":" + std::to_string(index);
    used.cpu_operators = placement_[kCpu];
    used.combined = {"prepare"};
    if (!job_.inference_only) used.combined.push_back("io");
    // ONNX Runtime computes in the file's types, except where a provider does otherwise.
    used.precision = job_.model_precision;
    if (provider_.device == "cuda") {
      const CudaGpu gpu = cuda_gpu(index);
      used.device_name = gpu.name;
      if (used.precision == "int8") used.precision = "fp32";  // it runs each operator in floats
      if (gpu.has_tf32) used.default_precision = "tf32";
      const bool allows_tf32 = provider_options_["use_tf32"].text() != "0";
      if (gpu.has_tf32 && allows_tf32 && used.precision == "fp32") used.precision = "tf32";
    } else if (name_ == kCpu && (used.precision == "fp16" || used.precision == "bf16")) {
#if defined(__aarch64__) || defined(_M_ARM64)
      used.precision.reset();
#else
      used.precision = "fp32";
#endif
    }
    return used;
  }

  std::optional<Refusal> explain(const std::exception& error) const override {
    const auto* own = dynamic_cast<const Ort::Exception*>(&error);
    if ((own && own->GetOrtErrorCode() == ORT_NOT_IMPLEMENTED) ||
        search(R"((is not a registered function/op|No Op registered|Unsupported model IR version)"
               R"(|Current official support for domain|Type Error: Type 'tensor\(b?float16\)'))",
               error.what())) {
      return unsupported(one_line(error.what()));
    }
    return std::nullopt;
  }

 private:
  void check_binding(const Ort::TypeInfo& type) const {
    if (job_.inference_only && (type.GetONNXType() != ONNX_TYPE_TENSOR ||
                                type.GetTensorTypeAndShapeInfo().GetElementType() ==
                                    ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING)) {
      throw unsupported("ONNX Runtime cannot bind strings, sequences or maps", "use `mode: full`");
    }
  }

  Ort::SessionOptions session_options() const {
    Ort::SessionOptions options;
    const Json& settings = job_.settings;
    options.SetGraphOptimizationLevel(kLevels.at(settings["graph_optimization_level"].text()));
    options.SetIntraOpNumThreads(static_cast<int>(settings["intra_op_num_threads"].integer()));
    if (!settings["enable_mem_pattern"].is_truthy()) options.DisableMemPattern();
    for (const auto& key : settings["session_config"].keys()) {
      options.AddConfigEntry(key.c_str(), settings["session_config"][key].text().c_str());
    }
    for (const auto& name : job_.dims.keys()) {
      Ort::ThrowOnError(Ort::GetApi().AddFreeDimensionOverrideByName(options, name.c_str(),
                                                                     job_.dims[name].integer()));
    }
    if (name_ != kCpu) add_provider(options);
    return options;
  }

  // Unlike Python's, this API reports a provider that cannot start instead of using the CPU.
  void add_provider(Ort::SessionOptions& options) const {
    Settings settings;
    for (const auto& key : provider_options_.keys()) settings[key] = provider_options_[key].text();
    try {
      if (provider_.device == "cuda") {
        add_cuda(options, settings);
      } else {
        options.AppendExecutionProvider(provider_.short_name, settings);
      }
    } catch (const Ort::Exception& error) {
      throw unavailable(name_ + " did not start: " + one_line(error.what()));
    }
  }

  static void add_cuda(Ort::SessionOptions& options, const Settings& settings) {
    const OrtApi& api = Ort::GetApi();
    Names keys, values;
    for (const auto& [key, value] : settings) {
      keys.push_back(key.c_str());
      values.push_back(value.c_str());
    }
    OrtCUDAProviderOptionsV2* cuda = nullptr;
    Ort::ThrowOnError(api.CreateCUDAProviderOptions(&cuda));
    const std::shared_ptr<OrtCUDAProviderOptionsV2> owner(cuda, api.ReleaseCUDAProviderOptions);
    Ort::ThrowOnError(api.UpdateCUDAProviderOptions(cuda, keys.data(), values.data(), keys.size()));
    options.AppendExecutionProvider_CUDA_V2(*cuda);
  }

  const Job& job_;
  const std::string& name_;  // of the provider
  const Json& provider_options_;
  const Provider& provider_;
  OrtLibrary library_;  // first: every `Ort` object needs it
  Ort::Env environment_{ORT_LOGGING_LEVEL_WARNING, "harness"};
  Ort::AllocatorWithDefaultOptions allocator_;
  Ort::Session session_{nullptr};
  Placement placement_;
  std::vector<Ort::AllocatedStringPtr> owned_names_;
  Names output_names_;
};

}  // namespace

HARNESS_EXPORT Backend* create_backend(const Job& job) { return new OnnxRuntime(job); }

}  // namespace harness
