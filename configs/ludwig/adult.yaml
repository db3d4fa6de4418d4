# Income above $50K? For UCI's Adult, with a header line that names its columns.
input_features:
  - {name: age, type: number}
  - {name: workclass, type: category}
  - {name: fnlwgt, type: number}
  - {name: education, type: category}
  - {name: education-num, type: number}
  - {name: marital-status, type: category}
  - {name: occupation, type: category}
  - {name: relationship, type: category}
  - {name: race, type: category}
  - {name: sex, type: category}
  - {name: capital-gain, type: number}
  - {name: capital-loss, type: number}
  - {name: hours-per-week, type: number}
  - {name: native-country, type: category}
output_features:
  - {name: income, type: binary, preprocessing: {fallback_true_label: ">50K"}}
combiner: {type: concat, num_fc_layers: 2, output_size: 64}
trainer: {batch_size: 128}
