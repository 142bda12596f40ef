# yaml-language-server: $schema=../docs/spec.schema.json
# A modern residual network: x + W2 gelu(W1 LN(x)), and then a SwiGLU block.
name: blocks
data: {source: spirals}
hidden:
  - {units: 16, activation: linear}
  - {units: 64, activation: gelu, layer_norm: before}
  - {units: 16, activation: linear, residual: 2, init: {name: lecun_normal, scale: 0.1}}
  - {units: 48, activation: silu, layer_norm: before, gated: true}
  - {units: 16, activation: linear, residual: 2, init: {name: lecun_normal, scale: 0.1}}
output: {layer_norm: before}
train: {optimizer: {name: adamw, learning_rate: 0.01}, schedule: cosine}
