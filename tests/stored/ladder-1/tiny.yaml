data:
  sequence_length: 16
  sources:
    a: a.jsonl
  split: 90,10,0
model:
  architecture:
    hidden_size: 24
    intermediate_size: 48
    model_type: llama
    num_attention_heads: 3
    num_hidden_layers: 1
scaling:
  learning_rates:
  - 0.01
  tokens:
  - 320
  - 640
  - 1280
  widths:
  - 8
  - 16
  - 24
storage: runs
tokenizer:
  train:
    vocab_size: 260
train:
  batch_size: 4
  keep_checkpoints: 1
  learning_rate: 0.01
  optimizer: adamw
  precision: float32
  steps: 20
