# Chooses the rates of shakespeare-quick.yaml on validation users: two settings for each method.
# At a rate of 1, every method that was tried diverged while personalizing.
dataset: {name: shakespeare, zeta: 0.2, support: 0.2, window: 20, max_characters: 1050}
methods:
  - {name: fedavg-ft, local_rate: 0.3}
  - {name: fedmaml, loss_after_epochs: [1, 3], server_rate: 1e-2}
  - {name: fedper-meta, outer_rate: 0.5}
  - {name: afml, loss_after_epochs: [1, 3], server_rate: 1e-2}
rounds: 40
evaluation: {every: 40, populations: []}
sweep:
  methods.afml.inner_rate: [0.1, 0.3]
  methods.fedavg-ft.finetune_rate: [0.1, 0.3]
  methods.fedmaml.inner_rate: [0.1, 0.3]
  methods.fedper-meta.inner_rate: [0.1, 0.3]
