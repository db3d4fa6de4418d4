# A customer's intent, one of 77, for PolyAI's Banking77.
input_features:
  - {name: text, type: text, preprocessing: {lowercase: true}}
output_features:
  - {name: category, type: category}
combiner: {type: concat}
trainer: {batch_size: 128, epochs: 6}
