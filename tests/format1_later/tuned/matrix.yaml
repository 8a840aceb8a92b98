models:
- name: net
  onnx: ../models/net.onnx
  data: {file: ../models/labelled.npz, samples: 1000, held_back: 400}
  batch_sizes: [1]
targets:
- {name: ort-cpu-t1, runtime: ort, device: cpu, precision: fp32, threads: 1}
- name: ort-cpu-int8-t1-quantization=weights
  runtime: ort
  device: cpu
  precision: int8
  threads: 1
  options: {quantization: weights}
runs: 4
average_last: 2
trials: auto
budget: 60.0
close_enough: 0.05
max_drop: 0.03
timeout: 600.0
duration: 5.0
percentile: 99
generation_runs: 4
seed: 0
mode: full
schedule: turns
