# Chooses the rates of shakespeare-quick.yaml on validation users: four settings for each method.
dataset: {name: shakespeare, zeta: 0.2, support: 0.2, window: 20, max_characters: 1050}
methods:
  - fedavg-ft
  - {name: fedmaml, loss_after_epochs: [1, 3]}
  - fedper-meta
  - {name: afml, loss_after_epochs: [1, 3]}
rounds: 20
evaluation: {every: 20, populations: []}
sweep:
  methods.afml.inner_rate: [0.3, 1.0]
  methods.afml.server_rate: [3e-3, 1e-2]
  methods.fedavg-ft.finetune_rate: [0.3, 1.0]
  methods.fedavg-ft.local_rate: [0.1, 0.3]
  methods.fedmaml.inner_rate: [0.3, 1.0]
  methods.fedmaml.server_rate: [3e-3, 1e-2]
  methods.fedper-meta.inner_rate: [0.3, 1.0]
  methods.fedper-meta.outer_rate: [0.3, 1.0]
