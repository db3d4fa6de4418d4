name: sweep
storage: runs
tokenizer:
  train:
    vocab_size: 280
model:
  architecture:
    model_type: llama
    hidden_size: 8
    intermediate_size: 8
    num_attention_heads: 2
    num_hidden_layers: 1
data:
  sequence_length: 16
  split: 90,10,0
  deduplicate: near
  decontaminate:
  - test.jsonl
  sources:
    web:
      path: web.jsonl
      filters:
      - gopher
      keep:
        score:
          min: 2
      redact: true
train:
  steps: 4
  batch_size: 4
  precision: float32
  checkpoint_every: 4
  eval_rows: 4
sweep:
  search: grid
  scheduler: none
  parameters:
    data.sources.web.keep.score.min:
      grid:
      - 1
      - 3
