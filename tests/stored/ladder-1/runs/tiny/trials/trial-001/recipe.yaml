name: tiny-trial-001
storage: runs
seed: 0
tokenizer:
  train:
    vocab_size: 260
model:
  pretrained: null
  architecture:
    hidden_size: 24
    intermediate_size: 48
    model_type: llama
    num_attention_heads: 3
    num_hidden_layers: 1
  config: {}
  trust_remote_code: false
  lora: null
  quantization: null
  initial_weights: null
  position_embeddings: true
  attention: auto
  loader: auto
data:
  sources:
    a:
      path:
      - a.jsonl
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
      filters:
        gopher: null
        c4: null
        fineweb: null
        functions: []
      keep: {}
      scores: {}
      redact: []
      max_tokens: null
  sequence_length: 16
  split: 90,10,0
  isolate_documents: false
  on_bad_record: error
  deduplicate: null
  decontaminate: null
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
  objective: pretrain
  steps: 5
  epochs: null
  tokens: null
  batch_size: 4
  micro_batch_size: auto
  optimizer: adamw
  learning_rate: 0.01
  schedule: constant_then_decay
  warmup_steps: 1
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
  keep_checkpoints: 1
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
scaling: null
