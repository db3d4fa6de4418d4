name: tiny-trial-003
storage: runs
seed: 0
tokenizer:
  train:
    vocab_size: 300
model:
  pretrained: null
  architecture:
    hidden_size: 8
    intermediate_size: 16
    model_type: llama
    num_attention_heads: 2
    num_hidden_layers: 1
  trust_remote_code: false
data:
  sources:
    a:
      path:
      - a.jsonl
      validation: []
      exclude: []
      weight: 3.21
      column: text
      format: auto
      documents: file
      quotes: true
    b:
      path:
      - b.txt
      validation: []
      exclude: []
      weight:
        0: 1.0
        3: 3.0
      column: text
      format: auto
      documents: file
      quotes: true
  sequence_length: 32
  split: 90,10,0
  isolate_documents: false
  on_bad_record: error
train:
  objective: pretrain
  steps: 20
  epochs: null
  batch_size: 8
  micro_batch_size: auto
  optimizer: muon
  learning_rate: 0.00471
  schedule: cosine
  warmup_steps: null
  decay_fraction: 0.2
  final_learning_rate_fraction: 0.1
  weight_decay: 0.1
  betas:
  - 0.9
  - 0.95
  max_grad_norm: 1.0
  precision: float32
  compile: auto
  activation_checkpointing: false
  checkpoint_every: 4
  checkpoint_minutes: 15
  keep_checkpoints: 1
  eval_every: 100
  eval_rows: 128
  init_from: null
cluster:
  workers: auto
  accelerator: auto
  parallelism: ddp
  devices: null
  gpu_memory_limit: null
  max_failures: 5
tracking:
  mlflow: null
  wandb: null
sweep: null
