# Whole generations, with a key-value cache. It needs the huggingface extra, and downloads 350 MB.
models:
  - huggingface: distilbert/distilgpt2
    generate: {prompt_tokens: 128, new_tokens: 32}
  # Speech, with word error rate and real-time factor. The table lists clips and what they say.
  # - {huggingface: openai/whisper-tiny, generate: {}, data: {file: clips.csv, audio: path, label: transcript}}
targets:
  - torch-cpu
  - {runtime: [ort, openvino], precision: [fp32, int8]}
