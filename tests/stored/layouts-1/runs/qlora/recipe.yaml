name: qlora
storage: runs
seed: 0
tokenizer: base
model:
  pretrained: base
  architecture: null
  config: {}
  trust_remote_code: false
  lora:
    rank: 2
    alpha: 32.0
    dropout: 0.0
    targets: []
    embeddings: false
    experts: auto
  quantization: nf4
  initial_weights: null
  position_embeddings: true
  attention: auto
  loader: auto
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
      header: []
      transform: null
      columns: {}
      system: null
      perturbation: null
  sequence_length: 96
  split: 990,9,1
  isolate_documents: false
  on_bad_record: error
  packing: true
  chat_template: null
  end_of_turn: null
  template_arguments: {}
  special_tokens: []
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
  tokens: null
  batch_size: 4
  micro_batch_size: auto
  optimizer: adamw
  learning_rate: 0.001
  schedule: cosine
  warmup_steps: null
  decay_fraction: 0.2
  final_learning_rate_fraction: 0.1
  weight_decay: 0.1
  betas:
  - 0.9
  - 0.95
  adam_epsilon: 1.0e-08
  max_grad_norm: 1.0
  z_loss: 0.0
  precision: float32
  compile: auto
  activation_checkpointing: false
  expert_balancing: auto
  expert_loss_weight: null
  expert_bias_rate: 0.001
  checkpoint_every: null
  checkpoint_minutes: 15
  keep_checkpoints: 3
  eval_every: 100
  eval_rows: 128
  samples: null
  keep_best: false
  early_stop: null
  skip_steps: []
  skip_spikes: null
  init_from: null
  cooldown: null
  dpo:
    beta: 0.1
    loss: sigmoid
    label_smoothing: 0.0
  simpo:
    beta: 2.0
    gamma: 0.5
  orpo:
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
  objective_settings: {}
  objective_traits: null
export:
  dtype: float32
evaluate:
  squad: null
  perplexity: null
  custom: null
quantize: null
cluster:
  workers: auto
  accelerator: auto
  parallelism: ddp
  tensor_parallel: 1
  context_parallel: 1
  expert_parallel: 1
  offload: false
  devices: null
  gpu_memory_limit: null
  max_failures: 5
  hang_seconds: 45
  memory_check: true
  cache_gb: auto
tracking:
  mlflow: null
  wandb: null
sweep: null
