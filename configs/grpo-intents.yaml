# Learns from rewards alone to name the topic of a bank customer's question, in one word. Run it from the repository's root.
model: {pretrained: HuggingFaceTB/SmolLM2-135M, lora: true}
data:
  sequence_length: 96
  sources:
    banking:
      path: data/banking77_train.csv
      validation: data/banking77_test.csv
      transform: jobs.intents:as_prompt
train:
  objective: grpo
  steps: 16
  batch_size: 8
  learning_rate: 5e-4
  eval_every: 8
  eval_rows: 160
  grpo:
    group_size: 16
    max_new_tokens: 1
    iterations: 2
    drop_groups_without_spread: true
    rewards:
      correct: {exact_match: answer}
