# yaml-language-server: $schema=../docs/spec.schema.json
# Five networks that each give a mean and a spread, for examples/spread.py.
name: spread
data: {}
hidden:
  - {units: 32, activation: silu}
  - {units: 32, activation: silu}
output: {init: {name: orthogonal, scale: 0.01}}
loss: gaussian
train:
  optimizer: {name: adam, learning_rate: 0.02}
  schedule: cosine
  batch_size: 128
  epochs: 60
  ensemble: {folds: 5}
