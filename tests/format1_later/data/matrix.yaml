models:
- name: labelled
  onnx: ../models/net.onnx
  data: {file: ../models/labelled.npz}
- name: shifted
  onnx: ../models/net.onnx
  data: {file: ../models/shifted.npz}
- name: repeated
  onnx: ../models/net.onnx
  data: {file: ../models/repeated.npz, samples: 120}
- name: own
  onnx: ../models/net.onnx
  data: {file: ../models/labelled.npz, metric: '../models/metric.py:margin'}
- name: bare
  onnx: ../models/encoder.onnx
  data: {file: ../models/bare.npz}
- name: boxes
  onnx: ../models/boxes.onnx
  data: {file: ../models/labelled.npz}
targets:
- ort-cpu
- name: dynamic
  runtime: ort
  device: cpu
  precision: int8
  options: {quantization: dynamic}
- {name: static, runtime: ort, device: cpu, precision: int8}
runs: 4
average_last: 2
trials: 2
budget: 60
close_enough: 0.05
max_drop: 0.01
timeout: 600
duration: 5
percentile: 99
generation_runs: 4
seed: 0
mode: full
schedule: turns
