# Teaches a base model to answer from a passage, then scores it in float and in int8.
model: {pretrained: HuggingFaceTB/SmolLM2-135M}
data:
  sequence_length: 512
  split: "1"
  sources:
    questions: data/train-v1.1.json
train:
  objective: sft
  steps: 40
  batch_size: 4
  learning_rate: 2e-4
quantize: true
evaluate:
  squad: data/dev-v1.1.json
