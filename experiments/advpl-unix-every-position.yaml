# The same users, split and test labels as advpl-unix.yaml, but trained on every position. The
# federated start takes one step for each user and round, with Adam on the server.
dataset: {name: schonlau, labels: every, split: random}
methods:
  - name: advpl
    start: {name: fedavg-ft, reptile_after: 0, reptile_steps: 1, reptile_rate: 0.02, finetune_rate: 0.3}
    batch_size: 16
    rate: 0.02
    dropout: 0.2
    warm_steps: 0
    joint_steps: 200
    own_share: 0.7
    closing_steps: 140
    closing_rate: 0.01
  - {name: ngram, pooled_weight: 0.01}
rounds: 500
evaluation: {every: 250, epochs: [0], populations: [seen], against: ngram}
