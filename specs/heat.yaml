# yaml-language-server: $schema=../docs/spec.schema.json
# A temperature u(x, t), for examples/heat.py to fit to the heat equation.
name: heat
task: regression
inputs: 2
hidden:
  - {units: 16, activation: tanh}
  - {units: 16, activation: tanh}
output: {units: 1}
dtype: float64
train: {optimizer: {name: adam, learning_rate: 0.01}, batch_size: full, steps: 500, validation: 0}
