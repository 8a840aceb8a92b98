# The other ways to ship a PyTorch model. LiteRT and ExecuTorch each get an environment of their
# own on first use, which downloads a few gigabytes. AOTInductor needs a C++ compiler.
models: [resnet18]
targets:
  - torch-cpu
  - {runtime: torch, options: {aot: true}}
  - ort-cpu
  - {runtime: [litert, executorch], precision: [fp32, int8]}
