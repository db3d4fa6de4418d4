# Teaches a base model to answer SQuAD's questions, quantizes it, and scores both.
model: {pretrained: HuggingFaceTB/SmolLM2-135M}
data:
  sequence_length: 512
  split: "1"
  sources:
    squad: data/train-v1.1.json
train:
  objective: sft
  steps: 50
  batch_size: 4
  learning_rate: 2e-4
quantize: true
evaluate:
  squad: data/dev-v1.1.json
  perplexity: data/wikitext2_test.txt
