# The AdvPL paper's Figure 5a: samples from one band of D1's scores. The paper shows one user.
dataset: {name: schonlau, labels: last, split: random}
model: {context: 6}
methods: [pl, {name: pl-sim, pick: random}, {name: advpl, pick: random}]
sweep:
  methods.pl-sim.band: &values [[0.5, 0.6], [0.6, 0.7], [0.7, 0.8], [0.8, 0.9], [0.9, 1]]
  methods.advpl.band: *values
evaluation: {populations: [seen], against: [pl, pl-sim]}
