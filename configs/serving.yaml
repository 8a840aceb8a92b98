# What a service sees: p99 at a given rate, and the highest rate that keeps p99 within a limit.
#   harness run configs/serving.yaml --hourly-cost 0.34 --out results/serving
#   harness pick results/serving --for capacity
models: [mobilenet_v3_small]
targets:
  - {runtime: [ort, openvino], rate: [50, 100]}  # requests a second, at random moments
  - {runtime: [ort, openvino], rate: max, max_p99: 25ms}
trials: 3
