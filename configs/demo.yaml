# A small Llama on Python's own documentation and library source. Nothing is downloaded.
name: demo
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
  batch_size: 16
  optimizer: muon
  learning_rate: 6e-3
  schedule: constant_then_decay
  checkpoint_every: 200
  eval_every: 200
