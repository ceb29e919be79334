# Chooses, on validation rows, the rates of the methods whose training differs from advpl's.
dataset: {name: schonlau, labels: last, split: random}
model: {context: 6}
methods: [global, global-ft, advpl-paper]
evaluation: {populations: []}
sweep:
  methods.global.rate: [0.003, 0.01, 0.03]
  methods.global.pooled_steps: [3000, 10000]
  methods.global-ft.rate: [0.01, 0.03]
  methods.global-ft.closing_rate: [2e-3, 6e-3]
  methods.advpl-paper.rate: [3e-4, 1e-3, 3e-3, 0.01]
