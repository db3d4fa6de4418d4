# Nine learning rates for a small Llama, each on a fifth of the real run. Nothing is downloaded.
#   rayapp sweep configs/sweep-lr.yaml && rayapp train runs/sweep-lr/best.yaml
name: sweep-lr
tokenizer: {train: {vocab_size: 2048}}
model:
  architecture: {model_type: llama, hidden_size: 128, intermediate_size: 384, num_hidden_layers: 4, num_attention_heads: 4}
data:
  sequence_length: 128
  split: "97,3,0"
  sources:
    docs: {path: "demo:docs", weight: 1}
    code: {path: "demo:code", weight: 2}
train:
  steps: 500
  batch_size: 8
  eval_rows: 32
sweep:
  search: grid
  trials: 9
  steps: 100
  parameters:
    train.learning_rate: {loguniform: [5e-4, 5e-2]}
