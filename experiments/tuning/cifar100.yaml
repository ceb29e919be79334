# Chooses the rates of cifar100-quick.yaml on validation users: four settings for each method,
# and more, further out, for each baseline whose best lay on the edge.
dataset: {name: cifar100, zeta: 0.2, support: 0.2}
methods:
  - afml
  - fedavg-ft
  - fedmaml
  - fedper-meta
  - local
  - {name: fedavg-ft, label: fedavg-ft further, finetune_rate: 0.1, local_rate: 0.1}
  - {name: fedavg-ft, label: fedavg-ft furthest, finetune_rate: 0.1, local_rate: 0.3}
  - {name: fedmaml, label: fedmaml further, inner_rate: 0.15, server_rate: 6e-3}
  - {name: fedper-meta, label: fedper-meta further, inner_rate: 0.15, outer_rate: 1.5}
rounds: 60
evaluation: {every: 60, populations: []}
sweep:
  methods.afml.inner_rate: [0.3, 0.6]
  methods.afml.server_rate: [3e-3, 6e-3]
  methods.fedavg-ft.finetune_rate: [0.03, 0.1]
  methods.fedavg-ft.local_rate: [0.003, 0.02]
  methods.fedmaml.inner_rate: [0.15, 0.3]
  methods.fedmaml.server_rate: [1e-3, 3e-3]
  methods.fedper-meta.inner_rate: [0.15, 0.3]
  methods.fedper-meta.outer_rate: [0.1, 0.5]
  methods.local.rate: [0.03, 0.1]
  methods.local.epochs: [20, 50]
