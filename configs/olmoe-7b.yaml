# A mixture of experts of OLMoE's shape, from scratch, on 10B tokens of FineWeb-Edu and 8 H100.
# Each token uses 8 of 64 experts: 1.3B of the 6.9B parameters. Watch `expert_imbalance` in metrics.jsonl.
# On several nodes, set `storage` to a folder or bucket that all of them share.
name: olmoe-7b
tokenizer: openai-community/gpt2
model:
  architecture:
    model_type: olmoe
    hidden_size: 2048
    intermediate_size: 1024
    num_hidden_layers: 16
    num_attention_heads: 16
    num_key_value_heads: 16
    num_experts: 64
    num_experts_per_tok: 8
    router_aux_loss_coef: 0.01
    max_position_embeddings: 4096
    vocab_size: 50304
data:
  sequence_length: 4096
  split: "999,1,0"
  sources:
    fineweb-edu: hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT
train:
  steps: 9000
  batch_size: 256
  optimizer: adamw
  learning_rate: 4e-4
  schedule: constant_then_decay
  warmup_steps: 500
  eval_every: 500
cluster:
  accelerator: gpu
  parallelism: hybrid  # Sharded within each node. On one node, that is fsdp.
