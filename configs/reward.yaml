# A model that scores replies. GRPO can take it as a reward: {model: runs/reward}.
model: {pretrained: runs/sft, lora: true}
data:
  sequence_length: 256
  split: "85,15,0"
  sources:
    pairs: data/politeness_pairs.json
train:
  objective: reward
  epochs: 0.5
  learning_rate: 5e-4
