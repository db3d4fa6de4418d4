name: glm4.5
storage: runs
seed: 0
tokenizer: bases/glm4.5
model:
  pretrained: bases/glm4.5
  architecture: null
  trust_remote_code: false
  lora:
    rank: 2
    alpha: 32.0
    dropout: 0.0
    targets: []
    embeddings: false
  initial_weights: null
  position_embeddings: true
data:
  sources:
    a:
      path:
      - chats.jsonl
      validation: []
      exclude: []
      weight: null
      column: text
      format: auto
      documents: file
      quotes: true
      columns: {}
      system: null
      perturbation: null
  sequence_length: 64
  split: 1,0,0
  isolate_documents: false
  on_bad_record: error
  packing: false
  chat_template: null
  end_of_turn: null
  template_arguments: {}
  markers: []
  order: rayapp
  reset_position_ids: false
  reset_attention_mask: false
  eod_mask_loss: false
  add_extra_token_to_sequence: true
  drop_last_partial_validation_sequence: true
  allow_ambiguous_pad_tokens: false
  mid_level_dataset_surplus: 0.005
train:
  objective: sft
  steps: 8
  epochs: null
  batch_size: 2
  micro_batch_size: auto
  optimizer: adamw
  learning_rate: 0.01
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
  keep_checkpoints: 3
  eval_every: 100
  eval_rows: 128
  init_from: null
  dpo:
    beta: 0.1
  kto:
    beta: 0.1
    desirable_weight: 1.0
    undesirable_weight: 1.0
  reward:
    centering: 0.0
  grpo:
    rewards:
      correct:
        numeric_answer: answer
        exact_match: null
        pattern: null
        function: null
        model: null
        weight: 1.0
    group_size: 8
    max_new_tokens: 256
    temperature: 1.0
    beta: 0.0
    loss: dapo
    log_every: 10
evaluate:
  squad: null
  perplexity: null
quantize: null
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
