# The AdvPL paper's UNIX experiment, with networks for two cores: the paper's baselines and ours,
# then AdvPL's parts one at a time. Settings were chosen on validation rows, those given here by
# tuning/advpl-unix.yaml.
dataset: {name: schonlau, labels: last, split: random}
model: {context: 6}
methods:
  - advpl
  - pl
  - pl-rand
  - pl-sim  # our selector alone
  - {name: advpl, label: weights alone, adversary_weight: 0}
  - {name: advpl-paper, rate: 0.003}
  - pl-euc
  - pl-cos
  - pl-multi
  - {name: global, <<: &pooled {rate: 0.003, pooled_steps: 10000}}
  - {name: global-ft, <<: *pooled}
  - ngram
evaluation: {populations: [seen], against: [pl, pl-rand]}
