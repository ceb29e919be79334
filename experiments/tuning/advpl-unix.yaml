# Chooses, on validation rows, the rates of the methods whose training differs from advpl's. The
# `further` rows go on where the best of a first grid lay on its edge.
dataset: {name: schonlau, labels: last, split: random}
model: {context: 6}
methods:
  - global
  - {name: global-ft, pooled_steps: 3000}
  - advpl-paper
  - {name: global, label: global further, pooled_steps: 20000}
  - {name: global-ft, label: global-ft further, rate: 0.003, pooled_steps: 10000}
evaluation: {populations: []}
sweep:
  methods.global.rate: [0.003, 0.01, 0.03]
  methods.global.pooled_steps: [3000, 10000]
  methods.global-ft.rate: [0.01, 0.03]
  methods.global-ft.closing_rate: [2e-3, 6e-3]
  methods.advpl-paper.rate: [3e-4, 3e-3, 0.03]
  methods.global further.rate: [0.001, 0.003]
  methods.global-ft further.closing_rate: [2e-3, 6e-3, 0.02]
