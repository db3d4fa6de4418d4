# The values of trial-002, which scored 5.5285 at step 4.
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
    num_attention_heads: 1
    num_hidden_layers: 1
    tie_word_embeddings: true
data:
  sources:
    a:
      path:
      - a.jsonl
      weight: 3.0
    b:
      path:
      - b.txt
      weight: 1.0
  sequence_length: 24
  split: 90,10,0
train:
  steps: 4
  batch_size: 3
  optimizer: adamw
  learning_rate: 0.015
  precision: float32
  checkpoint_every: 4
  keep_checkpoints: 1
  init_from: parent@2
