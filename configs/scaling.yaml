# Four sizes of a small Llama at four lengths, and the recipe for four times the largest run. Nothing is downloaded.
# Runs this short seldom follow a power law, so expect warnings about the fit.
#   rayapp scaling configs/scaling.yaml && rayapp train runs/scaling/best.yaml
name: scaling
tokenizer: {train: {vocab_size: 512}}
model:
  architecture: {model_type: llama, hidden_size: 48, intermediate_size: 144, num_hidden_layers: 2, num_attention_heads: 3}
data:
  sequence_length: 64
  split: "97,3,0"
  sources:
    code: "demo:code"
train:
  batch_size: 8
  eval_every: null
scaling:
  widths: [16, 24, 32, 48]
  scale_depth: false    # Two layers are too few to divide.
  tokens: [40K, 80K, 160K, 320K]
  learning_rates: [5e-3, 1e-2, 2e-2]
