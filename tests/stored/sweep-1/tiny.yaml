data:
  sequence_length: 32
  sources:
    a:
      path: a.jsonl
      weight: 3
    b:
      path: b.txt
      weight:
        0: 1
        6: 3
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
    data.sources.a.weight:
      uniform:
      - 1
      - 5
    train.learning_rate:
      loguniform:
      - 0.0001
      - 0.02
  steps: 20
  trials: 5
tokenizer:
  train:
    vocab_size: 300
train:
  batch_size: 8
  checkpoint_every: 4
  keep_checkpoints: 1
  precision: float32
  steps: 40
