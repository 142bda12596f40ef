# yaml-language-server: $schema=../docs/spec.schema.json
# Tells the three species of the Palmer penguins apart.
name: penguins
data:
  source: penguins
  target: species
hidden:
  - {units: 32, activation: tanh, dropout: 0.1}
  - 16
loss: {name: cross_entropy, label_smoothing: 0.02}  # or the loss would race towards 0, in jumps
train:
  optimizer: {name: adamw, learning_rate: 3e-3, weight_decay: 1e-4}
  epochs: 200
  batch_size: 32
  validation: 0.2
  seed: 0
