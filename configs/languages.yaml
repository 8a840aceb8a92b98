# The 15 rows that github.com/zhangchaosd/ModelInferBench publishes for a Windows PC with an Intel
# Arc A770 and an NVIDIA GTX 1070 Ti, under one method. Rows that this machine lacks read
# `unavailable`. `harness devices` shows how it numbers its GPUs; docs/stacks.md lists the toolchains.
models:
  - name: efficientnet_b4
    torchvision: efficientnet_b4
    inputs:
      input: {shape: [batch, 3, 224, 224]}

batch_sizes: [1, 4, 128]

targets:
  # The CPU
  - torch-cpu
  - {runtime: ort, device: cpu, host: [python, cpp, csharp]}
  - {runtime: openvino, device: cpu, host: [python, cpp]}

  # The NVIDIA GPU. On Windows, PyTorch needs a CUDA build: see "Environments" in docs/stacks.md.
  - torch-cuda
  - {runtime: ort, device: cuda, host: [python, cpp, csharp]}
  - {runtime: ort, device: "directml:1", host: csharp}
  - {runtime: openvino, device: "gpu:1"}

  # The Intel GPU, which drives the display
  - {runtime: openvino, device: "gpu:0", host: [python, cpp]}
  - {runtime: ort, device: "directml:0", host: csharp}

exclude:
  - {device: cpu, batch_size: 128}

runs: 20
average_last: 10
