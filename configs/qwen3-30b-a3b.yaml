# A mixture of experts of Qwen3-30B-A3B's shape, from scratch, on 16 cards of 80 GB.
# `rayapp plan configs/qwen3-30b-a3b.yaml --gpus 16xH100 --no-data` shows its memory and its hours.
# Set `storage` to a folder or bucket that all nodes share.
name: qwen3-30b-a3b
tokenizer: Qwen/Qwen3-30B-A3B
model:
  architecture:
    model_type: qwen3_moe
    hidden_size: 2048
    intermediate_size: 6144
    moe_intermediate_size: 768
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    num_experts: 128
    num_experts_per_tok: 8
    norm_topk_prob: true
    max_position_embeddings: 40960
    rope_theta: 1000000
    vocab_size: 151936
data:
  sequence_length: 8192
  isolate_documents: true
  split: "999,1,0"
  sources:
    fineweb-edu: hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT
train:
  tokens: 10B
  batch_size: 256
  optimizer: adamw
  learning_rate: 3e-4
  schedule: constant_then_decay
  activation_checkpointing: true
  eval_every: 500
cluster:
  accelerator: gpu
  workers: 16
  parallelism: fsdp
  expert_parallel: 8  # Within a node of eight.
