# The AFML paper's four methods on the start of each role's text, in a size for two cores. The
# rates are the best of tuning/shakespeare.yaml.
dataset: {name: shakespeare, zeta: 0.2, support: 0.2, window: 20, max_characters: 1050}
methods:
  - {name: afml, inner_rate: 0.25, loss_after_epochs: [1, 3], server_rate: 1e-2}
  - {name: fedavg-ft, local_rate: 0.2, finetune_rate: 0.25}
  - {name: fedmaml, inner_rate: 0.25, loss_after_epochs: [1, 3], server_rate: 1e-2}
  - {name: fedper-meta, inner_rate: 0.25, outer_rate: 0.5}
rounds: 60
evaluation: {every: 30, populations: [unseen]}
