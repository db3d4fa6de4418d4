# Who survived? For seaborn's titanic.csv, whose `alive` repeats the target and so is left out.
input_features:
  - {name: pclass, type: category}
  - {name: sex, type: category}
  - {name: age, type: number, preprocessing: {missing_value_strategy: fill_with_mean}}
  - {name: sibsp, type: number}
  - {name: parch, type: number}
  - {name: fare, type: number}
  - {name: embarked, type: category}
output_features:
  - {name: survived, type: binary}
combiner: {type: concat}
trainer: {batch_size: 64}
