# The AdvPL paper's Figure 5a, with the settings of advpl-unix-budgets.yaml.
dataset: {name: schonlau, labels: last, split: random}
model: {size: full}
methods:
  - {name: pl, <<: &training {rate: 1e-3, closing_rate: 2e-4, warm_steps: 500, joint_steps: 1000}}
  - {name: pl-sim, <<: *training}
  - {name: advpl, <<: *training}
  - name: advpl-paper
    <<: *training
    code: 256
    autoencoder_width: 512
    autoencoder_layers: 2
    selector_steps: 3000
evaluation: {populations: [seen], against: [pl, pl-sim]}
sweep:
  methods.pl-sim.band: &values [[0.5, 0.6], [0.6, 0.7], [0.7, 0.8], [0.8, 0.9], [0.9, 1]]
  methods.advpl.band: *values
  methods.advpl-paper.band: *values
