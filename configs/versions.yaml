# Is the upgrade worth it? Releases of one runtime are interleaved in one column, so a difference of a
# few percent can be shown. Each `packages` list is downloaded once into its own environment.
models: [resnet18]

targets:
  - ort-cpu   # the installed release
  - {runtime: ort, packages: [onnxruntime==1.20.1]}
  - {runtime: ort, packages: [onnxruntime==1.22.1]}
  - openvino-cpu
  - {runtime: openvino, packages: [openvino==2025.3.0]}
