# The same users, split and test labels as advpl-unix.yaml, but trained on every position. All
# networks share one federated start, which takes one step for each user and round, with Adam on
# the server.
dataset: {name: schonlau, labels: every, split: random}
methods:
  - {name: fedavg-ft, label: start, reptile_after: 0, reptile_steps: 1, reptile_rate: 0.02}
  - name: pl
    <<: &training
      after: start
      batch_size: 16
      rate: 0.02
      dropout: 0.2
      warm_steps: 0
      joint_steps: 200
      closing_steps: 140
      closing_rate: 0.01
  - {name: pl-rand, <<: *training, own_share: 0.7}
  - {name: advpl, <<: *training, own_share: 0.7}
  - {name: ngram, pooled_weight: 0.01}
rounds: 500
evaluation: {every: 250, epochs: [0], populations: [seen], against: [pl, pl-rand, ngram]}
