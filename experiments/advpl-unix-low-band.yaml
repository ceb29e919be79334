# The AdvPL paper's Figure 5b: more and more samples from the lowest band. The paper shows one user.
dataset: {name: schonlau, labels: last, split: random}
model: {context: 6}
methods:
  - pl
  - {name: pl-sim, <<: &low {pick: random, band: [0.5, 0.6]}}
  - {name: advpl, <<: *low}
sweep:
  methods.pl-sim.budget: &values [400, 600, 800, 1000]
  methods.advpl.budget: *values
evaluation: {populations: [seen], against: [pl, pl-sim]}
