# The AdvPL paper's Table II and Figures 3 and 4, in its sizes, which want a GPU. The paper gives
# no rates or steps; these are untuned.
dataset:
  name: shakespeare
  partition: natural
  training_users: 40
  validation_users: 0
  unseen_users: 0
  longest_role: 10000
  window: 100
  stride: 1
  labels: last
  validation_share: 0.15
model: {name: recurrent, size: full}
methods:
  - {name: pl, <<: &training {rate: 1e-3, closing_rate: 2e-4, warm_steps: 2500, joint_steps: 5000}}
  - {name: pl-rand, <<: *training}
  - {name: pl-euc, <<: *training}
  - {name: pl-cos, <<: *training}
  - {name: pl-multi, <<: *training}
  - {name: pl-sim, <<: *training}
  - {name: advpl, <<: *training}
  - name: advpl-paper
    <<: *training
    code: 256
    autoencoder_width: 512
    autoencoder_layers: 2
    selector_steps: 3000
  - {name: global, rate: 1e-3, pooled_steps: 50000}
evaluation: {populations: [seen], against: [pl, pl-rand]}
sweep:
  methods.pl-rand.budget: &values [2000, 4000, 6000, 8000]
  methods.pl-euc.budget: *values
  methods.pl-cos.budget: *values
  methods.pl-multi.budget: *values
  methods.pl-sim.budget: *values
  methods.advpl.budget: *values
  methods.advpl-paper.budget: *values
