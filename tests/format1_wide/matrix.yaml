# What commit 265caae measured into run/, and with `--only linear` profiled into profile/.
models:
  - {name: linear, python: "models/nets.py:linear", inputs: {x: [batch, 8]}, batch_sizes: [1, 4]}
  - {name: shapes, onnx: models/shapes.onnx, data_shapes: [{length: 2, weight: 3}, {length: 5}]}
  - {name: rows, onnx: models/shapes.onnx, inputs: {x: {file: models/rows.npy}}}
  - {name: overflow, onnx: models/overflow.onnx, inputs: {x: {range: [1, 100]}}}
  - {name: endless, onnx: models/endless.onnx}
  - {name: softmax, op: Softmax, inputs: {input: [4, 8]}}
  - {name: shufflenet, torchvision: shufflenet_v2_x0_5}
  - {name: fails, python: "models/nets.py:Fails", inputs: {x: [batch, 8]}}
  - {name: crashes, python: "models/nets.py:Crashes", inputs: {x: [batch, 8]}}
  - {name: exhausts, python: "models/nets.py:Exhausts", inputs: {x: [batch, 8]}}
targets:
  - torch-cpu
  - torch-mps
  - {name: ort, runtime: ort, threads: 1, options: {optimization_level: basic}}
  - {runtime: ort, precision: int8}
  - {runtime: torch, precision: int8}
  - openvino-cpu
  - {runtime: openvino, precision: fp16}
  - {runtime: [ort, openvino], concurrency: 2}
exclude:
  - {model: [fails, crashes, exhausts, shufflenet], target: [ort*, openvino*, "*int8"]}
  - {model: [overflow, endless, softmax, rows], target: "*-cpu-*"}
  - {model: endless, target: openvino*}
  - {batch_size: 4, target: "*-cpu-*"}
runs: 4
average_last: 2
trials: 2
duration: 0.005
timeout: 25
