# The teacher for distill.yaml: a small Llama on children's stories.
tokenizer: {train: {vocab_size: 1024}}
model:
  architecture: {model_type: llama, hidden_size: 128, intermediate_size: 384, num_hidden_layers: 3, num_attention_heads: 4}
data:
  sequence_length: 64
  split: "97,3,0"
  sources:
    stories: data/tinystories.jsonl
train:
  steps: 600
  batch_size: 24
  learning_rate: 8e-3
  schedule: constant_then_decay
  eval_every: null
  eval_rows: 512
