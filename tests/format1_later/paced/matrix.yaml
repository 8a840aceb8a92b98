models:
- {name: net, onnx: ../models/net.onnx}
targets:
- {name: ort-cpu-r100, runtime: ort, device: cpu, rate: 100.0}
- {name: ort-cpu-rmax-p99=5ms, runtime: ort, device: cpu, rate: max, max_p99: 5.0ms}
- {name: openvino-cpu-r100-c2, runtime: openvino, device: cpu, concurrency: 2, rate: 100.0}
runs: 20
average_last: 10
trials: 2
budget: 60
close_enough: 0.05
max_drop: 0.01
timeout: 600
duration: 0.2
generation_runs: 4
seed: 0
mode: full
schedule: turns
