# A student learns the predictions of the run of distill-teacher.yaml, and takes its tokenizer.
model:
  architecture: {model_type: llama, hidden_size: 64, intermediate_size: 192, num_hidden_layers: 2, num_attention_heads: 2}
data:
  sequence_length: 64
  split: "97,3,0"
  sources:
    stories: data/tinystories.jsonl
train:
  objective: distill
  distill: {teacher: runs/distill-teacher}
  steps: 300
  batch_size: 8
  learning_rate: 1e-2
  schedule: constant_then_decay
  eval_every: null
  eval_rows: 512
