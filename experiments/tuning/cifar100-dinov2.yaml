# Chooses the rates of cifar100-dinov2.yaml on validation users, at zeta 0.2.
dataset:
  name: cifar100
  training_users: 100
  validation_users: 20
  unseen_users: 30
  seen_test_examples: 1
model: {name: "hf:facebook/dinov2-small", image_size: 112}
methods:
  - {name: afml, loss_after_epochs: 1}
  - {name: fedmaml, loss_after_epochs: 1}
  - fedper-meta
  - {name: fedavg-ft, local_epochs: 1}
rounds: 20
evaluation: {every: 10, epochs: [1], populations: []}
sweep:
  methods.afml.inner_rate: [0.3, 0.8, 2]
  methods.afml.server_rate: [2e-3, 8e-3]
  methods.fedmaml.inner_rate: [0.3, 0.8, 2]
  methods.fedmaml.server_rate: [2e-3, 8e-3]
  methods.fedper-meta.inner_rate: [0.3, 0.8, 2]
  methods.fedper-meta.outer_rate: [0.5, 1.5]
  methods.fedavg-ft.finetune_rate: [0.3, 0.8, 2]
  methods.fedavg-ft.local_rate: [0.03, 0.2] # 0.8 diverges
