# What privacy.py runs, for one method and epsilon at a time. The network is small, since noise
# grows with the number of shared weights.
dataset: {name: digits, training_users: 10000, validation_users: 0, unseen_users: 1000}
model: {shallow: true, latent: 64}
methods:
  - {name: afml, inner_rate: 0.6, server_rate: 0.03, server_decay: true, epochs: 5}
  - {name: fedavg-ft, local_rate: 0.2, finetune_rate: 0.3, epochs: 20}
  - {name: fedmaml, inner_rate: 0.3, server_rate: 0.03, server_decay: true, epochs: 5}
  - {name: local, rate: 0.3, epochs: 100}
  - {name: nearest}
  - {name: class-means}
  - {name: lda}
rounds: 50
users_per_round: 600
evaluation: {every: 50, epochs: [0], populations: [unseen]}
runtime: {engine: inline}
