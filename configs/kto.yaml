# Learns from replies that are labelled good or bad. A pair counts as one of each.
model: {pretrained: runs/sft, lora: true}
data:
  sequence_length: 256
  split: "85,15,0"
  sources:
    labelled: data/politeness_pairs.json
train:
  objective: kto
  epochs: 0.25
  learning_rate: 2e-4
  kto: {beta: 0.1, desirable_weight: 1, undesirable_weight: 1}
