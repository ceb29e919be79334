# The AdvPL paper's 40 roles and its largest budget, with a label at every position. A window holds
# 100 labels, so 80 windows stand for the paper's 8,000 samples. The federated start takes one step
# for each user and round, with Adam on the server.
dataset:
  name: shakespeare
  partition: natural
  training_users: 40
  validation_users: 0
  unseen_users: 0
  longest_role: 10000
  window: 100
  validation_share: 0.1
model: {name: recurrent, latent: 128}
methods:
  - {name: fedavg-ft, label: start, batch_size: 16, reptile_after: 0, reptile_steps: 1, reptile_rate: 0.01}
  - name: pl
    <<: &stages {batch_size: 8, warm_steps: 0, closing_steps: 0}
    after: start
    joint_steps: 40
    rate: 1e-3
  - name: pl-rand
    <<: &borrowing
      <<: *stages
      after: start
      joint_steps: 60
      rate: 3e-3
      dropout: 0.3
      own_share: 0.5
      budget: 80
  - {name: pl-euc, <<: *borrowing}
  - {name: pl-cos, <<: *borrowing}
  - {name: pl-sim, <<: *borrowing}
  - {name: advpl, <<: *borrowing}
  - {name: ngram, smoothing: 3, pooled_weight: 1}
  - {name: global, batch_size: 32, dropout: 0.3, rate: 0.01, pooled_steps: 1500}
rounds: 1000
users_per_round: 2
evaluation: {every: 500, epochs: [0], populations: [seen], against: [pl, pl-rand, pl-sim]}
