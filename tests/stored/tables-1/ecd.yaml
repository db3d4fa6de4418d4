input_features:
- name: x
  type: number
- name: flag
  type: binary
- name: colour
  type: category
  encoder:
    embedding_size: 4
- name: note
  type: text
  encoder:
    embedding_size: 8
    num_filters: 4
    num_fc_layers: 0
- name: words
  type: sequence
  encoder:
    embedding_size: 8
- name: as_set
  column: words
  type: set
  encoder:
    embedding_size: 8
- name: as_bag
  column: words
  type: bag
  encoder:
    embedding_size: 8
- name: point
  type: vector
  encoder:
    type: passthrough
output_features:
- name: price
  type: number
  preprocessing:
    normalization: zscore
  loss:
    weight: 2
- name: sign
  type: binary
- name: label
  type: category
- name: animals
  type: set
- name: swapped
  type: vector
- name: phrase
  type: text
  decoder:
    state_size: 4
- name: tokens
  column: colour
  type: sequence
  decoder:
    state_size: 4
    cell_type: lstm
trainer:
  epochs: 4
  batch_size: 16
  learning_rate: 0.02
  early_stop: -1
  validation_field: combined
combiner:
  type: concat
  num_fc_layers: 1
  output_size: 8
  dropout: 0.1
