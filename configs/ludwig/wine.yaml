# The grade of a red wine, for UCI's Wine Quality.
input_features:
  - {name: fixed acidity, type: number}
  - {name: volatile acidity, type: number}
  - {name: citric acid, type: number}
  - {name: residual sugar, type: number}
  - {name: chlorides, type: number}
  - {name: free sulfur dioxide, type: number}
  - {name: total sulfur dioxide, type: number}
  - {name: density, type: number}
  - {name: pH, type: number}
  - {name: sulphates, type: number}
  - {name: alcohol, type: number}
output_features:
  - {name: quality, type: number}
combiner: {type: concat, num_fc_layers: 2, output_size: 128}
trainer: {batch_size: 128}
