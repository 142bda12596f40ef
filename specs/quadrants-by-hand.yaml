# yaml-language-server: $schema=../docs/spec.schema.json
# x1*x2 is positive where |x1 + x2| exceeds |x1 - x2|, and two ReLUs make each absolute value.
name: quadrants-by-hand
data: {source: quadrants, noise: 0.05, scale: none}
inputs: 2
hidden:
  - {units: 4, activation: relu, weights: [[1, -1, 1, -1], [1, -1, -1, 1]], bias: false}
output: {units: 1, activation: sigmoid, weights: [[4], [4], [-4], [-4]], bias: false}
