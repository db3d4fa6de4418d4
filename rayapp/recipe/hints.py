"""Our names for the keys of transformers' Trainer, TRL, PEFT, Axolotl, torchtitan and Megatron."""

from typing import Any

_ACCUMULATION = "the rows of a step over all workers. Gradients are accumulated as needed to reach it"

# Our key, the names that other tools have for it, and what differs.
# A key of ours is listed under its own name where other tools have it in another section.
HINTS = [
    ("name", "run_name experiment_name", ""),
    ("name", "resume_from_checkpoint auto_resume_from_checkpoints", "since a run of the same name resumes"),
    ("storage", "output_dir dump_folder", "the folder that holds the runs"),
    ("seed", "seed data_seed", ""),
    ("tokenizer", "tokenizer_name tokenizer_name_or_path tokenizer_path tokenizer_config tokenizer_model", ""),
    ("model.pretrained", "model_name_or_path pretrained_model_name_or_path base_model model_name", ""),
    ("model.pretrained", "ref_model ref_model_name_or_path", "since the reference is the model that the run begins from"),
    ("model.trust_remote_code", "trust_remote_code", ""),
    ("model.attention", "attn_implementation flash_attention use_flash_attn", ""),
    ("model.architecture.model_type", "model_type", ""),
    ("model.architecture.hidden_size", "hidden_size", ""),
    ("model.architecture.num_hidden_layers", "num_layers num_hidden_layers", ""),
    ("model.architecture.num_attention_heads", "num_attention_heads", ""),
    ("model.lora", "lora use_peft peft_config adapter", ""),
    ("model.lora.rank", "lora_r lora_rank r", ""),
    ("model.lora.alpha", "lora_alpha", ""),
    ("model.lora.dropout", "lora_dropout", ""),
    ("model.lora.targets", "target_modules lora_target_modules lora_target_linear", ""),
    ("model.lora.embeddings", "modules_to_save lora_modules_to_save", ""),
    ("data.sources", "dataset datasets dataset_name dataset_path train_dataset train_file data_path", ""),
    ("data.sources.NAME.validation", "eval_dataset test_datasets validation_file", ""),
    ("data.sources.NAME.column", "dataset_text_field text_column_name json_keys", ""),
    ("data.sequence_length", "sequence_length max_length max_seq_length max_seq_len sequence_len", ""),
    ("data.sequence_length", "seq_len seq_length block_size max_prompt_length", ""),
    ("data.split", "split val_set_size validation_split_percentage", "as in '95,5,0'"),
    ("data.packing", "packing sample_packing", ""),
    ("data.chat_template", "chat_template chat_template_path chat_template_jinja", ""),
    ("train", "training training_args trainer", ""),
    ("train.objective", "objective rl", ""),
    ("train.steps", "steps max_steps train_iters max_iters num_train_steps", ""),
    ("train.epochs", "epochs num_train_epochs num_epochs max_epochs", ""),
    ("train.tokens", "train_tokens num_tokens", ""),
    ("train.batch_size", "rampup_batch_size", "with a schedule such as {0: 32, 800: 64}"),
    ("train.batch_size", "batch_size global_batch_size train_batch_size", ""),
    ("train.batch_size", "gradient_accumulation_steps accumulate_grad_batches", _ACCUMULATION),
    ("train.batch_size", "per_device_train_batch_size local_batch_size", f"{_ACCUMULATION}; train.micro_batch_size limits what a device holds at once"),
    ("train.micro_batch_size", "micro_batch_size per_device_eval_batch_size auto_find_batch_size", ""),
    ("train.optimizer", "optimizer optim", ""),
    ("train.learning_rate", "learning_rate lr", ""),
    ("train.schedule", "lr_scheduler_type lr_scheduler lr_decay_style decay_type", ""),
    ("train.warmup_steps", "warmup_steps lr_warmup_iters", ""),
    ("train.warmup_steps", "warmup_ratio lr_warmup_fraction", "a number of steps"),
    ("train.decay_fraction", "decay_ratio", ""),
    ("train.final_learning_rate_fraction", "min_lr min_lr_factor cosine_min_lr_ratio", "a share of the peak"),
    ("train.weight_decay", "weight_decay", ""),
    ("train.betas", "adam_beta1 adam_beta2 beta1 beta2", "as in [0.9, 0.95]"),
    ("train.adam_epsilon", "adam_epsilon adam_eps eps epsilon", ""),
    ("train.max_grad_norm", "max_grad_norm max_norm clip_grad gradient_clipping", ""),
    ("train.precision", "bf16 fp16 mixed_precision mixed_precision_param torch_dtype", "bfloat16, float32 or float8"),
    ("train.compile", "compile torch_compile", ""),
    ("train.activation_checkpointing", "gradient_checkpointing activation_checkpoint", ""),
    ("train.activation_checkpointing", "recompute_activations recompute_granularity", ""),
    ("train.expert_loss_weight", "moe_aux_loss_coeff", ""),
    ("train.checkpoint_every", "save_steps save_interval save_strategy saves_per_epoch", "in steps"),
    ("train.keep_checkpoints", "save_total_limit keep_latest_k", ""),
    ("train.eval_every", "eval_steps eval_interval eval_strategy evals_per_epoch", "in steps"),
    ("train.eval_rows", "eval_iters max_eval_samples", "in rows"),
    ("train.keep_best", "load_best_model_at_end metric_for_best_model", "true or a metric's name"),
    ("train.early_stop", "early_stopping_patience early_stopping patience", "a number of validations"),
    ("train.skip_steps", "iterations_to_skip skip_train_iteration_range", "as in [54, [60, 65]]"),
    ("train.dpo.beta", "beta rl_beta dpo_beta pref_beta", "or the beta of the objective in use: under train.simpo, train.kto, train.objective_settings and so on"),
    ("train.dpo.label_smoothing", "label_smoothing dpo_label_smoothing", ""),
    ("train.dpo.loss", "loss_type", "or train.grpo.loss; simpo, orpo and a loss of your own are each a train.objective"),
    ("train.distill.teacher", "teacher teacher_model teacher_model_name_or_path", "with train.objective=distill"),
    ("train.distill.on_policy", "lmbda", ""),
    ("train.simpo.gamma", "simpo_gamma", ""),
    ("train.simpo.gamma", "gamma_beta_ratio", "which is that ratio times beta"),
    ("train.orpo.beta", "orpo_alpha", ""),
    ("train.reward.centering", "center_rewards_coefficient", ""),
    ("train.grpo.rewards", "reward_funcs reward_weights", ""),
    ("train.grpo.group_size", "num_generations", ""),
    ("train.grpo.max_new_tokens", "max_completion_length", ""),
    ("train.grpo.iterations", "num_iterations ppo_epochs", ""),
    ("train.grpo.mini_batches", "steps_per_generation", ""),
    ("train.grpo.epsilon", "clip_ratio clip_ratio_low", ""),
    ("train.grpo.epsilon_high", "clip_ratio_high", ""),
    ("train.grpo.ratio", "importance_sampling_level", ""),
    ("train.grpo.mask_truncated", "mask_truncated_completions", ""),
    ("train.grpo.drop_groups_without_spread", "filter_groups", ""),
    ("train.grpo.tools.max_turns", "max_tool_calling_iterations", ""),
    ("cluster.workers", "num_processes nproc_per_node world_size num_gpus", ""),
    ("cluster.accelerator", "use_cpu no_cuda", ""),
    ("cluster.parallelism", "parallelism fsdp fsdp_config deepspeed data_parallel_shard_degree", "ddp, fsdp, hybrid or auto"),
    ("cluster.tensor_parallel", "tensor_parallel tensor_parallel_size tensor_model_parallel_size tensor_parallel_degree tp_size", ""),
    ("cluster.context_parallel", "context_parallel context_parallel_size context_parallel_degree sequence_parallel_degree cp_size", ""),
    ("cluster.expert_parallel", "expert_parallel expert_parallel_size expert_model_parallel_size expert_parallel_degree ep_size", ""),
    ("cluster.offload", "cpu_offload offload_optimizer optimizer_cpu_offload enable_cpu_offload", ""),
    ("model.quantization", "load_in_4bit load_in_8bit quantization_bit bnb_4bit_quant_type", "nf4 or int8"),
    ("tracking", "logging_steps log_interval", "and note that every step is logged"),
    ("tracking", "report_to use_wandb enable_wandb use_mlflow", ""),
    ("tracking.wandb.project", "wandb_project", ""),
    ("tracking.wandb.entity", "wandb_entity", ""),
    ("tracking.mlflow.uri", "mlflow_tracking_uri", ""),
]  # fmt: skip
_BY_THEIR_NAME = {theirs: (ours, note) for ours, names, note in HINTS for theirs in names.split()}


def hint(content: Any) -> str:
    """A sentence about the first key in a mapping that has a hint, or "". Inner keys come before outer ones."""
    for key, value in content.items() if isinstance(content, dict) else ():
        ours, note = look_up(str(key))
        if found := hint(value) or (ours and f" For {key!r}, use {ours}{', ' * bool(note)}{note}."):
            return found
    return ""


def look_up(key: str) -> tuple[str, str]:
    """Our key and the note for another tool's key. Both are empty if there is no hint."""
    return _BY_THEIR_NAME.get(key.lstrip("-").replace("-", "_").lower(), ("", ""))
