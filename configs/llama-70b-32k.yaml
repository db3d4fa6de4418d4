# A model of Llama 3.1 70B's shape, from scratch, in rows of 32,768 tokens on 64 cards of 80 GB.
# `rayapp plan configs/llama-70b-32k.yaml --gpus 64xH100 --no-data` shows its memory and its hours.
# Set `storage` to a folder or bucket that all nodes share.
name: llama-70b-32k
tokenizer: HuggingFaceTB/SmolLM3-3B  # Llama 3's vocabulary, from a repository that is not gated.
model:
  architecture:
    model_type: llama
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
    num_key_value_heads: 8
    max_position_embeddings: 131072
    rope_theta: 500000
    rms_norm_eps: 1e-5
    vocab_size: 128256
data:
  sequence_length: 32768
  isolate_documents: true
  split: "999,1,0"
  sources:
    fineweb-edu: hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT
train:
  tokens: 10B
  batch_size: 128
  optimizer: adamw
  learning_rate: 1.5e-4
  schedule: constant_then_decay
  activation_checkpointing: true
  eval_every: 500
cluster:
  accelerator: gpu
  workers: 64  # With [48, 64], it goes on after losing a node.
  parallelism: fsdp
  tensor_parallel: 2
  context_parallel: 4
