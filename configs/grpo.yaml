# Learns to give a sum within a few tokens. The questions are built in.
model: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct, lora: true}
data:
  sequence_length: 64
  split: "75,25,0"
  sources:
    sums: {path: "demo:sums", system: Be brief.}
train:
  objective: grpo
  steps: 12
  batch_size: 4
  learning_rate: 1e-3
  eval_every: 6
  grpo:
    group_size: 8
    max_new_tokens: 10
    rewards:
      correct: {numeric_answer: answer}
