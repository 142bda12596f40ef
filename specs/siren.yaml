# yaml-language-server: $schema=../docs/spec.schema.json
# An image as a function of its pixels' places (Sitzmann et al., 2020), for examples/siren.py.
name: siren
task: regression
inputs: 2
hidden:
  - &sine {units: 64, activation: {name: sin, frequency: 30}, init: siren}
  - *sine
  - *sine
output: {units: 1, init: siren}
train: {optimizer: {name: adam, learning_rate: 3e-4}, batch_size: full, steps: 200, validation: 0}
