# The Shakespeare half of the AFML paper's Table 2 and its Figure 1, in a size for two cores. The
# rates are the best of tuning/shakespeare.yaml.
dataset: {name: shakespeare, support: 0.2, window: 20, max_characters: 1050}
methods:
  - {name: afml, inner_rate: 0.25, loss_after_epochs: [1, 3], server_rate: 1e-2}
  - {name: fedavg-ft, local_rate: 0.2, finetune_rate: 0.25}
  - {name: fedmaml, inner_rate: 0.25, loss_after_epochs: [1, 3], server_rate: 1e-2}
  - {name: fedper-meta, inner_rate: 0.25, outer_rate: 0.5}
  - local
rounds: 300
sweep: {dataset.zeta: [0.2, 0.8]}
evaluation: {every: 50, populations: [unseen]}
