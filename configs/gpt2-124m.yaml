# GPT-2 124M on 10B tokens of FineWeb-Edu, on every GPU of the cluster.
# On several nodes, set `storage` to a folder or bucket that all of them share.
name: gpt2-124m
tokenizer: openai-community/gpt2
model:
  architecture:
    model_type: gpt2
    n_embd: 768
    n_layer: 12
    n_head: 12
    n_positions: 1024
    vocab_size: 50304  # The tokenizer's 50,257, rounded up to a size that GPUs multiply faster.
    activation_function: gelu_pytorch_tanh
    resid_pdrop: 0.0
    embd_pdrop: 0.0
    attn_pdrop: 0.0
data:
  sequence_length: 1024
  split: "999,1,0"
  sources:
    fineweb-edu: hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT
train:
  steps: 19000
  batch_size: 512
  optimizer: muon
  learning_rate: 2e-3
  schedule: constant_then_decay
  warmup_steps: 300
  checkpoint_every: 2000
  eval_every: 500
  eval_rows: 2048
cluster:
  accelerator: gpu
