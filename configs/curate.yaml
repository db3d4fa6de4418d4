# Python's documentation among planted junk and copies, validated on clean pages of it. Nothing is downloaded.
#   rayapp plan configs/curate.yaml && rayapp peek configs/curate.yaml --dropped
#   rayapp train configs/curate.yaml
#   rayapp train configs/curate.yaml name=raw data.sources.web.filters=[] data.deduplicate=null
#   rayapp sweep configs/curate.yaml
name: curate
tokenizer: {train: {vocab_size: 2048}}
model:
  architecture: {model_type: llama, hidden_size: 128, intermediate_size: 384, num_hidden_layers: 2, num_attention_heads: 4}
data:
  sequence_length: 128
  split: "1,0,0"
  sources:
    web:
      path: demo:crawl
      filters: [gopher]
    clean: {validation: "demo:clean"}
  deduplicate: near
train: {steps: 200, batch_size: 8, learning_rate: 6e-3}
sweep:
  search: grid
  scheduler: none
  parameters:
    # The planted listings have up to 65% words. A threshold that is too high drops real pages too.
    data.sources.web.filters.gopher.min_alphabetic_words: {grid: [0, 0.4, 0.7, 0.97, 1]}
