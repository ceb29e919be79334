# The AdvPL paper's UNIX experiment, with networks for two cores: the paper's baselines and ours,
# then AdvPL's parts one at a time. Settings were chosen on validation rows.
dataset: {name: schonlau, labels: last, split: random}
model: {context: 6}
methods:
  - advpl
  - pl
  - pl-rand
  - pl-sim  # our selector alone
  - {name: advpl, label: weights alone, adversary_weight: 0}
  - advpl-paper
  - pl-euc
  - pl-cos
  - pl-multi
  - global
  - global-ft
  - ngram
evaluation: {populations: [seen], against: [pl, pl-rand]}
