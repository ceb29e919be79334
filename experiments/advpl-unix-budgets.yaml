# The AdvPL paper's Table I and Figures 3 and 4, with networks for two cores.
dataset: {name: schonlau, labels: last, split: random}
model: {context: 6}
methods:
  - pl
  - {name: global, rate: 0.003, pooled_steps: 10000}
  - pl-rand
  - pl-euc
  - pl-cos
  - pl-multi
  - pl-sim
  - advpl
sweep:
  methods.pl-rand.budget: &values [400, 600, 800, 1000]
  methods.pl-euc.budget: *values
  methods.pl-cos.budget: *values
  methods.pl-multi.budget: *values
  methods.pl-sim.budget: *values
  methods.advpl.budget: *values
evaluation: {populations: [seen], against: [pl, pl-sim]}
