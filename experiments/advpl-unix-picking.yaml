# Does the GAN select better than distances, or only pick by a better rule? Here each selector has
# the rule that it lacks in advpl-unix.yaml. One more row measures `usefulness`.
dataset: {name: schonlau, labels: last, split: random}
model: {context: 6}
methods:
  - pl-sim
  - {name: pl-euc, label: pl-euc diverse, pick: diverse}
  - {name: pl-cos, label: pl-cos diverse, pick: diverse}
  - pl-rand
  - {name: pl-sim, label: pl-sim useful, usefulness: true}
  - {name: pl-sim, label: pl-sim top, pick: top}
evaluation: {populations: [seen], against: [pl-rand, pl-sim]}
