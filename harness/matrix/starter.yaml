# yaml-language-server: $schema=matrix.schema.json
# Measure with `harness run matrix.yaml`. Add --dry-run to list the cells first.

models:
  - resnet18                       # a torchvision name: seeded weights, no download
  # - models/mine.onnx             # a file, relative to this one
  # - name: encoder
  #   onnx: models/encoder.onnx
  #   dims: {sequence_length: 128} # every free axis but the batch needs a size
  # - python: model.py:build       # a function that returns a torch.nn.Module
  #   inputs:
  #     x: {shape: [batch, 3, 224, 224]}

batch_sizes: [1, 4]

# `harness devices` lists what this machine can run. The others read "unavailable".
targets:
  - torch-cpu
  - torch-cuda
  - torch-mps
  - ort-cpu
  - ort-cuda
  - ort-directml
  - openvino-cpu
  - openvino-gpu
  # - {runtime: ort, device: cpu, precision: int8, threads: [1, 2]}   # a list is an axis

# exclude:
#   - {device: cpu, batch_size: 4}

runs: 20           # timed inferences in each process
average_last: 10   # the ones that count
trials: auto       # processes a cell: 3, then more while first place is undecided
