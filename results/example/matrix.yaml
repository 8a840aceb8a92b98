models:
- name: efficientnet_b4
  torchvision: efficientnet_b4
  inputs:
    input:
      shape: [batch, 3, 224, 224]
batch_sizes: [1, 4, 128]
targets: [torch-cpu, torch-cuda, torch-mps, ort-cpu, ort-cuda, ort-directml, openvino-cpu,
  openvino-gpu]
exclude:
- device: [cpu]
  batch_size:
  - "128"
runs: 20
average_last: 10
trials: auto
budget: 60
close_enough: 0.05
max_drop: 0.01
timeout: 600
duration: 5
percentile: 99
generation_runs: 20
seed: 0
mode: full
schedule: turns
