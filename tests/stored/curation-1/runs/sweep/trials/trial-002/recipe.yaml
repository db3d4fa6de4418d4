name: sweep-trial-002
storage: runs
seed: 0
tokenizer:
  train:
    vocab_size: 280
model:
  pretrained: null
  architecture:
    model_type: llama
    hidden_size: 8
    intermediate_size: 8
    num_attention_heads: 2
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
    web:
      path:
      - web.jsonl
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
        gopher:
          min_words: 50
          max_words: 100000
          min_mean_word_length: 3
          max_mean_word_length: 10
          max_hash_ratio: 0.1
          max_ellipsis_ratio: 0.1
          max_bullet_lines: 0.9
          max_ellipsis_lines: 0.3
          min_alphabetic_words: 0.8
          min_stop_words: 2
          max_duplicate_paragraphs: 0.3
          max_duplicate_paragraph_characters: 0.2
          max_duplicate_lines: 0.3
          max_duplicate_line_characters: 0.2
          max_top_2gram: 0.2
          max_top_3gram: 0.18
          max_top_4gram: 0.16
          max_duplicate_5grams: 0.15
          max_duplicate_6grams: 0.14
          max_duplicate_7grams: 0.13
          max_duplicate_8grams: 0.12
          max_duplicate_9grams: 0.11
          max_duplicate_10grams: 0.1
        c4: null
        fineweb: null
        functions: []
      keep:
        score:
          min: 3.0
          max: null
          one_of: []
          none_of: []
      scores: {}
      redact:
      - email
      - phone
      - ip
      max_tokens: null
  sequence_length: 16
  split: 90,10,0
  isolate_documents: false
  on_bad_record: error
  deduplicate:
    method: near
    ngram: 5
    bands: 14
    rows: 8
  decontaminate:
    files:
    - test.jsonl
    data: null
    words: 13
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
  steps: 4
  epochs: null
  tokens: null
  batch_size: 4
  micro_batch_size: auto
  optimizer: muon
  learning_rate: 0.003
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
  checkpoint_every: 4
  checkpoint_minutes: 15
  keep_checkpoints: 3
  eval_every: 100
  eval_rows: 4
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
  tasks: null
  every: null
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
