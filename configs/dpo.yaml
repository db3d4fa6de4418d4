# Prefers the chosen replies of pairs. It starts from, and refers to, the run of sft.yaml.
model: {pretrained: runs/sft, lora: true}
data:
  sequence_length: 256
  split: "85,15,0"
  sources:
    pairs: data/politeness_pairs.json
train:
  objective: dpo
  epochs: 0.5
  learning_rate: 2e-4
  dpo: {beta: 0.1}
