# MAML's sinusoid task (Finn et al. 2017) through fedmaml, with the published settings: a check of
# our meta-gradient from outside. A round is one of its steps, and an epoch one inner step.
dataset: {name: sinusoid}
model: plain
methods:
  - {name: fedmaml, inner_rate: 0.01, loss_after_epochs: 1, server_rate: 1e-3, clip_norm: null}
rounds: 70000
users_per_round: 25
evaluation: {every: 5000, epochs: [0, 1, 5, 10], populations: [unseen]}
runtime: {engine: inline}
