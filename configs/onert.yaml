# Samsung's onert beside two other runtimes. It needs Linux and the `onert` extra.
# A PyTorch model is converted to circle once for each batch size, and then cached.
models:
  - resnet18
  # A circle file runs on onert alone. `shape` frees a batch size that the file has fixed:
  # - circle: model.circle
  #   inputs: {"tico::x": {shape: [batch, 3, 224, 224]}}
targets:
  - onert-cpu
  - ort-cpu
  - torch-cpu
