// OpenVINO on the CPU, GPU and NPU.

#include <algorithm>
#include <cctype>
#include <set>
#include <unordered_map>

#include <openvino/openvino.hpp>

#include "backend.hpp"

namespace harness {
namespace {

using Type = ov::element::Type;

const std::map<std::string, Type> kTypes = {
    {"float32", ov::element::f32},   {"float64", ov::element::f64},  {"float16", ov::element::f16},
    {"bfloat16", ov::element::bf16}, {"int8", ov::element::i8},      {"int16", ov::element::i16},
    {"int32", ov::element::i32},     {"int64", ov::element::i64},    {"uint8", ov::element::u8},
    {"uint16", ov::element::u16},    {"uint32", ov::element::u32},   {"uint64", ov::element::u64},
    {"bool", ov::element::boolean},  {"string", ov::element::string}};

std::string upper(std::string text) {
  for (char& c : text) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  return text;
}

std::string lower(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

std::optional<std::string> precision_name(const Type& type) {
  if (type == ov::element::f32) return "fp32";
  if (type == ov::element::f16) return "fp16";
  if (type == ov::element::bf16) return "bf16";
  if (type == ov::element::i8 || type == ov::element::u8) return "int8";
  return std::nullopt;
}

// Shares the tensor's memory where the port takes it as it is.
ov::Tensor wrap(Tensor& tensor, const Type& type) {
  ov::Shape shape;
  for (const auto size : tensor.shape) shape.push_back(static_cast<std::size_t>(size));
  if (tensor.dtype == "int64" && type == ov::element::i32) {  // as an IR may hold such an input
    ov::Tensor narrow(type, shape);
    const auto* wide = reinterpret_cast<const std::int64_t*>(tensor.bytes.data());
    std::transform(wide, wide + narrow.get_size(), narrow.data<std::int32_t>(),
                   [](std::int64_t value) { return static_cast<std::int32_t>(value); });
    return narrow;
  }
  if (!kTypes.count(tensor.dtype) || kTypes.at(tensor.dtype) != type) {
    throw unsupported("the C++ host cannot feed " + tensor.dtype + " to input " + tensor.name +
                      ", which takes " + type.get_type_name());
  }
  if (!tensor.strings.empty()) return ov::Tensor(type, shape, tensor.strings.data());
  if (!tensor.bytes.empty()) return ov::Tensor(type, shape, tensor.bytes.data());
  return ov::Tensor(type, shape);
}

Tensor copy_of(const std::string& name, ov::Tensor value) {
  const auto type = std::find_if(kTypes.begin(), kTypes.end(), [&](const auto& entry) {
    return entry.second == value.get_element_type();
  });
  if (type == kTypes.end()) {
    throw unsupported("the C++ host cannot read output " + name + ", of type " +
                      value.get_element_type().get_type_name());
  }
  Tensor tensor{name, type->first, {}};
  for (const auto size : value.get_shape()) tensor.shape.push_back(static_cast<std::int64_t>(size));
  if (tensor.dtype == "string") {
    const std::string* strings = value.data<std::string>();
    tensor.strings.assign(strings, strings + value.get_size());
  } else {
    const auto* data = static_cast<const char*>(value.data());
    tensor.bytes.assign(data, data + value.get_byte_size());
  }
  return tensor;
}

class InferRequest : public Request {
 public:
  // With a context, inputs and outputs stay in the device's memory.
  InferRequest(ov::CompiledModel& model, const std::vector<std::string>& input_names,
               std::optional<ov::RemoteContext> context)
      : model_(model),
        input_names_(input_names),
        context_(std::move(context)),
        request_(model.create_infer_request()),
        states_(request_.query_state()),
        outputs_(model.outputs().size()) {
    for (const auto& port : model.outputs()) {
      if (context_ && port.get_partial_shape().is_static()) {
        const auto remote = context_->create_tensor(port.get_element_type(), port.get_shape(), {});
        request_.set_tensor(port, remote);
      }
    }
  }

  void set_inputs(Tensors& inputs) override {
    // Wrapping shares the tensor's memory, so a deployment does it once a buffer.
    auto& wrapped = wrapped_[&inputs];
    for (std::size_t i = 0; i < input_names_.size(); ++i) {
      if (i == wrapped.size()) {
        const auto named = [&](const Tensor& tensor) { return tensor.name == input_names_[i]; };
        Tensor& tensor = *std::find_if(inputs.begin(), inputs.end(), named);
        wrapped.push_back(wrap(tensor, model_.input(i).get_element_type()));
      }
      request_.set_input_tensor(i, context_ ? upload(wrapped[i]) : wrapped[i]);
    }
  }

  void execute() override { request_.infer(); }

  void get_outputs() override {
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      outputs_[i] = request_.get_output_tensor(i);
      if (context_ && outputs_[i].is<ov::RemoteTensor>()) outputs_[i] = download(outputs_[i]);
    }
  }

  void drop_outputs() override { std::fill(outputs_.begin(), outputs_.end(), ov::Tensor()); }

  void reset_state() override {
    for (auto& state : states_) state.reset();
  }

  Tensors named_outputs() override {
    Tensors named;
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      const auto& names = model_.output(i).get_names();
      const std::string name = names.empty() ? "output_" + std::to_string(i)
                                             : *std::min_element(names.begin(), names.end());
      named.push_back(copy_of(name, outputs_[i]));
    }
    return named;
  }

 private:
  ov::Tensor upload(const ov::Tensor& host) {
    ov::RemoteTensor remote =
        context_->create_tensor(host.get_element_type(), host.get_shape(), {});
    remote.copy_from(host);
    return ov::Tensor(remote);
  }

  static ov::Tensor download(const ov::Tensor& remote) {
    ov::Tensor host(remote.get_element_type(), remote.get_shape());
    remote.as<ov::RemoteTensor>().copy_to(host);
    return host;
  }

  ov::CompiledModel& model_;
  const std::vector<std::string>& input_names_;
  std::optional<ov::RemoteContext> context_;
  ov::InferRequest request_;
  std::vector<ov::VariableState> states_;
  std::unordered_map<const Tensors*, std::vector<ov::Tensor>> wrapped_;
  std::vector<ov::Tensor> outputs_;
};

class OpenVino : public Backend {
 public:
  explicit OpenVino(const Job& job) : job_(job), device_(job.settings["device"].text()) {}

  void load() override { model_ = core_.read_model(job_.model.native()); }

  void prepare() override {
    input_names_ = input_names();
    std::map<std::size_t, ov::PartialShape> by_port;
    for (std::size_t i = 0; i < input_names_.size(); ++i) by_port[i] = shape_of(input_names_[i]);
    model_->reshape(by_port);
    compiled_ = core_.compile_model(model_, device_, properties());
    model_.reset();
  }

  std::unique_ptr<Request> request() override {
    std::optional<ov::RemoteContext> context;
    if (job_.settings["remote_tensors"].is_truthy()) context = core_.get_default_context(device_);
    return std::make_unique<InferRequest>(compiled_, input_names_, std::move(context));
  }

  Actual actual() override {
    const ov::Any devices = compiled_.get_property(ov::execution_devices.name());
    const std::string name = devices.is<std::string>()
                                 ? devices.as<std::string>()
                                 : devices.as<std::vector<std::string>>().at(0);
    const std::string build = ov::get_openvino_version().buildNumber;
    Actual used;
    used.version = build.substr(0, build.find('-'));
    used.device = lower(name);
    std::replace(used.device.begin(), used.device.end(), '.', ':');
    used.precision = precision(name.find("NPU") == 0);
    used.default_precision =
        precision_name(core_.get_property(name, ov::hint::inference_precision));
    if (used.device == "cpu") {
      used.threads = compiled_.get_property(ov::inference_num_threads);
    } else {
      if (name.find('.') == name.npos) used.device += ":0";
      used.device_name = full_name(name);
    }
    if (name.find("GPU") == 0) used.device_memory_bytes = gpu_memory();
    return used;
  }

  std::optional<Refusal> explain(const std::exception& error) const override {
    if (const auto missing =
            search("(?:No conversion rule found for|the following ONNX) operations?: (.*)",
                   error.what())) {
      return unsupported("OpenVINO has no operator " + one_line(*missing));
    }
    if (const auto refused =
            search("(?:^|\n)[ -]*(.*(?:Unsupported (?:operation|data type|element type)"
                   "|doesn't support|Conversion is failed for).*)",
                   error.what())) {
      return unsupported("OpenVINO: " + one_line(*refused));
    }
    return std::nullopt;
  }

 private:
  ov::PartialShape shape_of(const std::string& name) const {
    Shape shape;
    for (const Json& size : job_.shapes[name].items()) shape.push_back(size.integer());
    return ov::PartialShape(shape);
  }

  // The job's name for each port, as in harness/formats/ir/ports.py.
  std::vector<std::string> input_names() const {
    const auto ports = model_->inputs();
    std::vector<std::string> names(ports.size()), left = job_.shapes.keys();
    for (const bool by_name : {true, false}) {
      for (std::size_t i = 0; i < ports.size(); ++i) {
        const auto found = std::find_if(left.begin(), left.end(), [&](const auto& name) {
          if (!by_name) return ports[i].get_partial_shape().compatible(shape_of(name));
          return ports[i].get_names().count(name) ||
                 ports[i].get_node()->get_friendly_name() == name;
        });
        if (names[i].empty() && found != left.end()) {
          names[i] = *found;
          left.erase(found);
        } else if (names[i].empty() && !by_name) {
          throw std::runtime_error("OpenVINO wants an input that the model does not declare: " +
                                   ports[i].get_node()->get_friendly_name());
        }
      }
    }
    return names;
  }

  ov::AnyMap properties() const {
    const Json& given = job_.settings["properties"];
    ov::AnyMap all;
    for (const auto& key : given.keys()) all[key] = given[key].text();
    return all;
  }

  std::optional<std::string> precision(bool on_npu) const {
    if (job_.model_precision == "int8") {  // the hint speaks only of the layers left in floats
      if (on_npu) return std::nullopt;     // it does not show the graph that it runs
      if (has_integer_layers()) return "int8";
    }
    const auto told = compiled_.get_property(ov::supported_properties);
    if (!std::count(told.begin(), told.end(), ov::hint::inference_precision.name())) {
      return std::nullopt;
    }
    return precision_name(compiled_.get_property(ov::hint::inference_precision));
  }

  bool has_integer_layers() const {
    const std::set<std::string> heavy = {"Convolution", "FullyConnected", "MatMul", "Gemm",
                                         "Deconvolution"};
    const auto graph = compiled_.get_runtime_model();
    for (const auto& layer : graph->get_ops()) {
      const auto& facts = layer->get_rt_info();
      const std::string type = upper(facts.at("runtimePrecision").as<std::string>());
      if (heavy.count(facts.at("layerType").as<std::string>()) && (type == "I8" || type == "U8")) {
        return true;
      }
    }
    return false;
  }

  // As in harness/runtimes/openvino/backend.py.
  std::string full_name(const std::string& device) const {
    const std::string name = core_.get_property(device, ov::device::full_name);
    if (!search("(llvmpipe|softpipe|swiftshader|basic render)", lower(name))) return name;
    return "software adapter: " + name.substr(0, name.find(" ("));
  }

  std::uint64_t gpu_memory() const {
    const ov::Any pools = core_.get_property(device_, "GPU_MEMORY_STATISTICS");
    std::uint64_t bytes = 0;
    for (const auto& pool : pools.as<std::map<std::string, std::uint64_t>>()) bytes += pool.second;
    return bytes;
  }

  const Job& job_;
  std::string device_;
  ov::Core core_;
  std::shared_ptr<ov::Model> model_;
  ov::CompiledModel compiled_;
  std::vector<std::string> input_names_;
};

}  // namespace

HARNESS_EXPORT Backend* create_backend(const Job& job) { return new OpenVino(job); }

}  // namespace harness
