# Chooses the rates of shakespeare-quick.yaml on validation users: two settings for each method.
dataset: {name: shakespeare, zeta: 0.2, support: 0.2, window: 20, max_characters: 1050}
methods:
  - {name: afml, loss_after_epochs: [1, 3], server_rate: 1e-2}
  - {name: fedavg-ft, local_rate: 0.2}
  - {name: fedper-meta, outer_rate: 0.5}
  - {name: fedmaml, loss_after_epochs: [1, 3], server_rate: 1e-2}
rounds: 20
evaluation: {every: 20, populations: []}
sweep:
  methods.afml.inner_rate: [0.1, 0.25]
  methods.fedavg-ft.finetune_rate: [0.1, 0.25]
  methods.fedmaml.inner_rate: [0.1, 0.25]
  methods.fedper-meta.inner_rate: [0.1, 0.25]
