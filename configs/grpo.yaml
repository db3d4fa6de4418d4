# Learns to give a sum within a few tokens. The questions are built in.
model: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct, lora: true}
data:
  sequence_length: 64
  split: "75,25,0"
  sources:
    sums: {path: "demo:sums", system: Be brief.}
train:
  objective: grpo
  steps: 30
  batch_size: 4
  learning_rate: 2e-4
  eval_every: 10
  grpo:
    group_size: 8
    max_new_tokens: 6
    rewards:
      correct: {numeric_answer: answer}
