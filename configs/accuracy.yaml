# Is int8 still good enough? A sentiment model on labelled sentences. It needs the huggingface
# extra, and downloads 270 MB. The sentences were written and labelled by a language model for this
# example, and are too few to prove a drop of under 1%: put a few thousand of your own in their place.
models:
  - huggingface: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    name: distilbert-sst2
    data: reviews.csv

targets:
  - torch-cpu
  - {runtime: ort, precision: [fp32, int8]}
  - openvino-cpu

max_drop: 1%
