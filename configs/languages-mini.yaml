# The impossible-languages study in miniature, for a laptop. The file may be any English prose.
tokenizer: {train: {vocab_size: 1024}}
model:
  architecture: {model_type: gpt2, n_layer: 2, n_head: 4, n_embd: 64, n_positions: 64, attn_pdrop: 0, embd_pdrop: 0, resid_pdrop: 0}
data:
  order: documents
  sequence_length: 64
  split: "93,2,5"
  sources:
    stories: data/tinystories.jsonl
train:
  steps: 240
  batch_size: 32
  learning_rate: 1e-2
  precision: float32
  checkpoint_every: 40
study:
  train_set: stories
  seeds: [0, 14, 41]
  languages:
    - shuffle_control
    - shuffle_local3
    - shuffle_local10
    - shuffle_even_odd
    - shuffle_deterministic21
    - shuffle_nondeterministic
    - reverse_control
    - reverse_partial
    - reverse_full
