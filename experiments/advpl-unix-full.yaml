# The AdvPL paper's sizes, which want a GPU. The paper gives no rates or steps; these are untuned.
dataset: {name: schonlau, labels: last, split: random}
model: {size: full}
methods:
  - {name: pl, <<: &training {rate: 1e-3, closing_rate: 2e-4, warm_steps: 500, joint_steps: 1000}}
  - {name: pl-rand, <<: &borrowing {<<: *training, budget: 1000}}
  - {name: pl-euc, <<: *borrowing}
  - {name: pl-cos, <<: *borrowing}
  - {name: pl-multi, <<: *borrowing}
  - {name: pl-sim, <<: *borrowing}
  - {name: advpl, <<: *borrowing}
  - name: advpl-paper
    <<: *borrowing
    code: 256
    autoencoder_width: 512
    autoencoder_layers: 2
    selector_steps: 3000
  - {name: global, rate: 1e-3, pooled_steps: 10000}
evaluation: {populations: [seen], against: [pl, pl-rand]}
