# The whole decision on one model: precisions, runtime settings and concurrency.
#   harness run configs/deploy.yaml --out results/deploy
#   harness pick results/deploy --for latency --max-error 1e-2
#   harness pick results/deploy --for throughput --max-latency 200ms --out deployment
# Needs the `timm` and `nncf` extras, and downloads 100 MB on first use.
models:
  - name: resnet50
    timm: resnet50.a1_in1k   # real weights: with random ones the errors would mean nothing
    # int8 calibrates on the inputs, so give it your own data:
    # inputs: {input: {images: photos/, mean: [123.7, 116.3, 103.5], scale: [58.4, 57.1, 57.4]}}
targets:
  - torch-cpu
  - {runtime: torch, device: cpu, options: {channels_last: true}}
  - {runtime: ort, device: cpu, precision: [fp32, int8]}
  - {runtime: openvino, device: cpu, precision: [fp32, auto, int8]}
  - {runtime: [ort, openvino], device: cpu, precision: int8, concurrency: [2, 4]}
  - {runtime: [torch, ort], device: cuda, precision: [tf32, fp16]}
duration: 3   # seconds that a trial with `concurrency` lasts
