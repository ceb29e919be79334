# The AdvPL paper's Shakespeare experiment in a size for two cores: 10 roles with 1,500 windows each.
dataset:
  name: shakespeare
  partition: natural
  training_users: 10
  validation_users: 0
  unseen_users: 0
  longest_role: 10000
  max_characters: 7536
  window: 40
  stride: 5
  labels: last
  validation_share: 0.15
model: {name: recurrent, context: 6}
methods:
  - {name: advpl, <<: &borrowing {budget: 2000, rate: 0.01}}
  - {name: pl, rate: 0.01}
  - {name: pl-rand, <<: *borrowing}
  - {name: pl-sim, <<: *borrowing}
  - {name: advpl-paper, <<: *borrowing}
  - {name: global-ft, rate: 0.01, pooled_steps: 2000}
  - ngram
evaluation: {populations: [seen], against: [pl, pl-rand]}
