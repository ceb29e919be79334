# The AdvPL paper's Figure 5b, with the settings of advpl-unix-budgets.yaml.
dataset: {name: schonlau, labels: last, split: random}
model: {size: full}
methods:
  - {name: pl, <<: &training {rate: 1e-3, closing_rate: 2e-4, warm_steps: 500, joint_steps: 1000}}
  - {name: pl-sim, <<: *training, band: &low [0.5, 0.6]}
  - {name: advpl, <<: *training, band: *low}
  - name: advpl-paper
    <<: *training
    band: *low
    code: 256
    autoencoder_width: 512
    autoencoder_layers: 2
    selector_steps: 3000
evaluation: {populations: [seen], against: [pl, pl-sim]}
sweep:
  methods.pl-sim.budget: &values [400, 600, 800, 1000]
  methods.advpl.budget: *values
  methods.advpl-paper.budget: *values
