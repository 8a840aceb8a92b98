# A sentence encoder under traffic of mixed lengths. Each runtime compiles it once, with the
# length free, and the grid gives a figure for each length and one for the whole mix.
# Needs the `huggingface` extra, and downloads 90 MB on first use.
models:
  - name: minilm
    huggingface: Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    data_shapes:
      - {sequence_length: 16, weight: 6}   # six requests in ten are this short
      - {sequence_length: 64, weight: 3}
      - {sequence_length: 128, weight: 1}
targets: [ort-cpu, ort-cuda, openvino-cpu, openvino-gpu]
