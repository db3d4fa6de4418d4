data:
  sequence_length: 24
  sources:
    a:
      path: a.jsonl
      weight: 3
    b:
      path: b.txt
      weight: 1
  split: 90,10,0
model:
  architecture:
    hidden_size: 8
    intermediate_size: 16
    model_type: llama
    num_attention_heads: 1
    num_hidden_layers: 1
    tie_word_embeddings: true
name: sweep
storage: runs
sweep:
  parameters:
    train.batch_size:
      grid:
      - 2
      - 3
  scheduler: none
tokenizer:
  train:
    vocab_size: 280
train:
  batch_size: 6
  checkpoint_every: 4
  init_from: parent@2
  keep_checkpoints: 1
  learning_rate: 0.015
  optimizer: adamw
  precision: float32
  steps: 4
