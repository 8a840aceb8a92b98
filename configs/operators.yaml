# Single operators at a transformer's sizes. docs/profiling.md describes the keys.
models:
  - name: layer_norm
    op: LayerNormalization
    inputs:
      X: [1, 384, 1024]
      Scale: {shape: [1024], value: 1.5}
      B: {shape: [1024], value: 0.25}
    attributes: {axis: -1, epsilon: 1.0e-5}
  - name: softmax # attention scores of 16 heads
    op: Softmax
    inputs:
      input: [1, 16, sequence, sequence]
    dims: {sequence: [128, 384]}
    attributes: {axis: -1}
  - name: top_k # sampling from GPT-2's vocabulary
    op: TopK
    inputs:
      X: [8, 50257]
      K: {value: [50]}
targets:
  - {runtime: torch, device: [cpu, cuda], precision: [fp32, fp16]}
  - {runtime: ort, device: [cpu, cuda], precision: [fp32, fp16]}
  - {runtime: openvino, device: [cpu, gpu], precision: [fp32, fp16]}
mode: inference_only # inputs and outputs are bound once, and stay on the device
runs: 200
average_last: 100
