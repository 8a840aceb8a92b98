# Whole generations, on PyTorch and on the engines. It needs the huggingface extra and a C++ compiler,
# downloads 270 MB of weights, and builds an environment for each engine on first use.
models:
  - huggingface: HuggingFaceTB/SmolLM2-135M-Instruct
    generate: {prompt_tokens: 64, new_tokens: 64}
  # Speech, with word error rate and real-time factor. The table lists clips and what they say.
  # - {huggingface: openai/whisper-tiny, generate: {}, data: {file: clips.csv, audio: path, label: transcript}}
targets:
  - torch-cpu
  - {runtime: [llama.cpp, openvino-genai, onnxruntime-genai], precision: [int8, int4]}
  - {runtime: ctranslate2, precision: int8}
