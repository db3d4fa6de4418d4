# A model of Llama 3.1 8B's shape, from scratch, in rows of 131,072 tokens on 8 cards of 80 GB.
# `rayapp plan configs/llama-8b-128k.yaml --gpus 8xH100 --no-data` shows its memory and its hours.
# Set `storage` to a folder or bucket that all nodes share.
name: llama-8b-128k
tokenizer: HuggingFaceTB/SmolLM3-3B  # Llama 3's vocabulary, from a repository that is not gated.
model:
  architecture:
    model_type: llama
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 131072
    rope_theta: 500000
    rms_norm_eps: 1e-5
    vocab_size: 128256
data:
  sequence_length: 131072
  isolate_documents: true
  split: "999,1,0"
  sources:
    fineweb-edu: hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT
train:
  tokens: 10B
  batch_size: 16
  optimizer: adamw
  learning_rate: 3e-4
  schedule: constant_then_decay
  activation_checkpointing: true
  eval_every: 500
cluster:
  accelerator: gpu
  workers: 8
  parallelism: fsdp
  context_parallel: 4
