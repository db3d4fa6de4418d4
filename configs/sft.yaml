# Teaches a base model to answer and stop. The file may be in any shape that docs/conversations.md lists.
model: {pretrained: HuggingFaceTB/SmolLM2-135M}
data:
  chat_template: chatml
  sequence_length: 256
  split: "95,5,0"
  sources:
    instructions: data/dolly.jsonl
train:
  objective: sft
  steps: 40
  batch_size: 4
  learning_rate: 3e-4
  eval_rows: 8
