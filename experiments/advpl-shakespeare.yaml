# The AdvPL paper's Table II in a size for two cores: 10 roles with 1,500 windows each, and a
# quarter of its budgets.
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
  - {name: pl, <<: &training {rate: 0.01}}
  - {name: global, <<: *training, pooled_steps: 2000}
  - {name: pl-rand, <<: *training}
  - {name: pl-euc, <<: *training}
  - {name: pl-cos, <<: *training}
  - {name: pl-multi, <<: *training}
  - {name: pl-sim, <<: *training}
  - {name: advpl, <<: *training}
  - ngram
sweep:
  methods.pl-rand.budget: &values [500, 1000, 1500, 2000]
  methods.pl-euc.budget: *values
  methods.pl-cos.budget: *values
  methods.pl-multi.budget: *values
  methods.pl-sim.budget: *values
  methods.advpl.budget: *values
evaluation: {populations: [seen], against: [pl, pl-sim]}
