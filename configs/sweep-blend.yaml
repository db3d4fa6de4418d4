# How much documentation to mix into code, for a model that is to write documentation. Nothing is downloaded.
#   rayapp sweep configs/sweep-blend.yaml && rayapp train runs/sweep-blend/best.yaml
name: sweep-blend
tokenizer: {train: {vocab_size: 2048}}
model:
  architecture: {model_type: llama, hidden_size: 128, intermediate_size: 384, num_hidden_layers: 4, num_attention_heads: 4}
data:
  sequence_length: 128
  split: "97,3,0"
  sources:
    docs: {path: "demo:docs", weight: 1}
    code: {path: "demo:code", weight: 1}
train:
  steps: 1000
  batch_size: 8
  learning_rate: 6e-3
  eval_rows: 32
sweep:
  search: optuna
  trials: 8
  steps: 100
  rank_by: docs     # Without it, by the plain mean over sources.
  max_repeats: 3    # The documentation is small, and more of it would be memorised.
  parameters:
    data.sources.docs.weight: {loguniform: [0.1, 10]}
