# yaml-language-server: $schema=../docs/spec.schema.json
# The tuned recipe for predicting amounts from a table.
name: tabular-regression
task: regression
data: {scale: rank, trends: true, min_category_count: 3}
embedding: {bins: 32, units: 4, std: 0, category_units: 8, category_l2: 1e-4}
hidden:
  - {units: auto, activation: silu, init: lecun_normal}
  - {units: auto, activation: silu, init: lecun_normal}
  - {units: auto, activation: silu, init: lecun_normal}
output: {init: zeros}
train:
  optimizer: {name: muon, learning_rate: 0.06, beta: 0.9, ns_steps: 3, weight_decay: 0.35}
  schedule: {name: linear, warmup: 0.05}
  decay_steps: 400
  average: 0.95
  batch_size: auto
  epochs: 40
  min_steps: 450
  max_steps: 1500
  validate_every: 0.0625
  ensemble:
    folds: 10
    budget: 6200
    variants:
      # Learns sharp thresholds quickly.
      - embedding.frequency: 30
        embedding.learning_rate_factor: 1
        embedding.scale: 4
        embedding.scale_learning_rate_factor: 10
      # Starts smooth and small, and drops inputs that do not help.
      - embedding.frequency: 16
        embedding.learning_rate_factor: 0.3
        embedding.weight_decay: 1
        embedding.scale: 0.7
        embedding.scale_learning_rate_factor: 4
        embedding.scale_l1: 1e-4
      # A linear model, left as it starts.
      - train.linear_start: true
        train.optimizer.learning_rate: 0
        train.steps: 1
