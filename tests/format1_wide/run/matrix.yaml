models:
- name: linear
  python: ../models/nets.py:linear
  inputs:
    x:
      shape: [batch, 8]
  batch_sizes: [1, 4]
- name: shapes
  onnx: ../models/shapes.onnx
  data_shapes:
  - {weight: 3.0, length: 2}
  - {length: 5}
- name: rows
  onnx: ../models/shapes.onnx
  inputs:
    x: {file: ../models/rows.npy}
- name: overflow
  onnx: ../models/overflow.onnx
  inputs:
    x:
      range: [1, 100]
- {name: endless, onnx: ../models/endless.onnx}
- name: softmax
  op: Softmax
  inputs:
    input:
      shape: [4, 8]
- {name: shufflenet, torchvision: shufflenet_v2_x0_5}
- name: fails
  python: ../models/nets.py:Fails
  inputs:
    x:
      shape: [batch, 8]
- name: crashes
  python: ../models/nets.py:Crashes
  inputs:
    x:
      shape: [batch, 8]
- name: exhausts
  python: ../models/nets.py:Exhausts
  inputs:
    x:
      shape: [batch, 8]
targets:
- torch-cpu
- torch-mps
- name: ort
  runtime: ort
  device: cpu
  threads: 1
  options: {optimization_level: basic}
- {name: ort-cpu-int8, runtime: ort, device: cpu, precision: int8}
- {name: torch-cpu-int8, runtime: torch, device: cpu, precision: int8}
- openvino-cpu
- {name: openvino-cpu-fp16, runtime: openvino, device: cpu, precision: fp16}
- {name: ort-cpu-c2, runtime: ort, device: cpu, concurrency: 2}
- {name: openvino-cpu-c2, runtime: openvino, device: cpu, concurrency: 2}
exclude:
- model: [fails, crashes, exhausts, shufflenet]
  target: [ort*, openvino*, '*int8']
- model: [overflow, endless, softmax, rows]
  target: ['*-cpu-*']
- model: [endless]
  target: [openvino*]
- target: ['*-cpu-*']
  batch_size: ['4']
runs: 4
average_last: 2
trials: 2
budget: 60
timeout: 25.0
duration: 0.005
seed: 0
mode: full
schedule: turns
