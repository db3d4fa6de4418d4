data:
  sequence_length: 32
  sources:
    a: a.jsonl
  split: 90,10,0
model:
  architecture:
    hidden_size: 8
    intermediate_size: 16
    model_type: llama
    num_attention_heads: 2
    num_hidden_layers: 1
storage: runs
sweep:
  parameters:
    train.learning_rate:
      grid:
      - 0.01
      - 0.001
tokenizer:
  train:
    vocab_size: 280
train:
  batch_size: 4
  checkpoint_every: 4
  precision: float32
  steps: 8
