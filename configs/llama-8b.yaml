# A model of Llama 3.1 8B's shape, from scratch, on 10B tokens of FineWeb-Edu and 8 H100.
# `rayapp plan configs/llama-8b.yaml --gpus 8xH100 --no-data` shows its memory and its hours.
# On several nodes, set `storage` to a folder or bucket that all of them share.
name: llama-8b
tokenizer: HuggingFaceTB/SmolLM3-3B  # Llama 3's vocabulary, from a repository that is not gated.
model:
  architecture:
    model_type: llama
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 8192
    rope_theta: 500000
    rms_norm_eps: 1e-5
    vocab_size: 128256
data:
  sequence_length: 8192
  isolate_documents: true
  split: "999,1,0"
  sources:
    fineweb-edu: hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT
train:
  steps: 9000
  batch_size: 128
  optimizer: adamw
  learning_rate: 3e-4
  schedule: constant_then_decay
  warmup_steps: 500
  activation_checkpointing: selective
  eval_every: 500
cluster:
  accelerator: gpu
  parallelism: hybrid  # Sharded within each node. On one node, that is fsdp.
