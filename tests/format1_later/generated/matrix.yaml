models:
- name: llama
  huggingface: ../models/llama
  data: {file: ../models/prompts.csv, samples: 50}
  generate:
    new_tokens: [5]
targets:
- torch-cpu
- ort-cpu
- {name: ort-cpu-int8, runtime: ort, device: cpu, precision: int8}
runs: 20
average_last: 10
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
