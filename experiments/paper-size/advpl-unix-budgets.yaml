# The AdvPL paper's Table I and Figures 3 and 4, in its sizes, which want a GPU. The paper gives
# no rates or steps; these are untuned.
dataset: {name: schonlau, labels: last, split: random}
model: {size: full}
methods:
  - {name: pl, <<: &training {rate: 1e-3, closing_rate: 2e-4, warm_steps: 500, joint_steps: 1000}}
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
  - {name: global, rate: 1e-3, pooled_steps: 10000}
evaluation: {populations: [seen], against: [pl, pl-rand]}
sweep:
  methods.pl-rand.budget: &values [400, 600, 800, 1000]
  methods.pl-euc.budget: *values
  methods.pl-cos.budget: *values
  methods.pl-multi.budget: *values
  methods.pl-sim.budget: *values
  methods.advpl.budget: *values
  methods.advpl-paper.budget: *values
