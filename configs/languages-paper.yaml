# Kallini et al. (2024) at full size: 150 runs of GPT-2 small on BabyLM, tagged as in the paper.
tokenizer: openai-community/gpt2
model:
  architecture:
    model_type: gpt2
    n_layer: 12
    n_head: 12
    n_embd: 768
    n_positions: 1024
    scale_attn_by_inverse_layer_idx: true
    reorder_and_upcast_attn: true
data:
  order: documents
  sequence_length: 1024
  sources:
    babylm: {path: data/babylm_100M/*_parsed.json, validation: data/babylm_dev/*_parsed.json}
train:
  steps: 3000
  batch_size: 512
  optimizer: adamw
  learning_rate: 6e-4
  warmup_steps: 300
  schedule: linear
  final_learning_rate_fraction: 0
  betas: [0.9, 0.999]
  checkpoint_every: 100
study:
  test: data/babylm_test/*_parsed.json
  seeds: [0, 14, 41, 53, 96]
  position_embeddings: [true, false]
  languages:
    - shuffle_control
    - shuffle_nondeterministic
    - shuffle_deterministic21
    - shuffle_deterministic57
    - shuffle_deterministic84
    - shuffle_local3
    - shuffle_local5
    - shuffle_local10
    - shuffle_even_odd
    - reverse_control
    - reverse_partial
    - reverse_full
    - hop_control
    - hop_tokens4
    - hop_words4
