# The values of trial-001, which scored 5.3212 at step 8.
name: sweep-best
storage: runs
tokenizer:
  train:
    vocab_size: 280
model:
  architecture:
    hidden_size: 8
    intermediate_size: 16
    model_type: llama
    num_attention_heads: 2
    num_hidden_layers: 1
data:
  sources:
    a:
      path:
      - a.jsonl
  sequence_length: 32
  split: 90,10,0
train:
  steps: 8
  batch_size: 4
  learning_rate: 0.01
  precision: float32
  checkpoint_every: 4
