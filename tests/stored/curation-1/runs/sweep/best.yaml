# The values of trial-001, which scored 5.6090 at step 4.
name: sweep-best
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
  sources:
    web:
      path:
      - web.jsonl
      filters:
        gopher: {}
      keep:
        score:
          min: 1.0
      redact:
      - email
      - phone
      - ip
  sequence_length: 16
  split: 90,10,0
  deduplicate:
    method: near
  decontaminate:
    files:
    - test.jsonl
train:
  steps: 4
  batch_size: 4
  precision: float32
  checkpoint_every: 4
  eval_rows: 4
