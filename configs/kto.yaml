# Learns from replies that are labelled good or bad. A pair counts as one of each.
# To compare it with dpo.yaml, read pair_accuracy. KTO's accuracy is of single replies, and is lower.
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
  eval_rows: 256  # All that are held out, so that both replies to each prompt are scored.
  kto: {beta: 0.1, desirable_weight: 1, undesirable_weight: 1}
