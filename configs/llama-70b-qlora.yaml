# Fine-tunes Llama 3.3 70B on one card of 80 GB, with its blocks in 4 bits. It needs the `bitsandbytes` extra.
# The model is gated: accept its licence on the hub, or name a folder that holds it.
# `rayapp plan configs/llama-70b-qlora.yaml --gpus 1xH100 --no-data` shows its memory.
name: llama-70b-qlora
model:
  pretrained: meta-llama/Llama-3.3-70B-Instruct
  lora: true
  quantization: nf4
data:
  sequence_length: 2048
  split: "98,2,0"
  sources:
    instructions: data/dolly.jsonl
train:
  objective: sft
  batch_size: 16
  activation_checkpointing: true
export:
  dtype: auto  # The base's bfloat16.
cluster:
  accelerator: gpu
  workers: 1
