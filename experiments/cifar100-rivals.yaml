# The rivals that a reviewer asks for. Their rates are not tuned yet: give this file to `tune` first.
dataset: {name: cifar100, support: 0.2}
methods:
  - fedavg-ft
  - fedper
  - fedrep
  - fedbabu
  - ditto
  - {name: knn-per, after: fedavg-ft}
  - proto-maml
  - proto-prior
  - local
rounds: 300
sweep: {dataset.zeta: [0.2, 0.8]}
evaluation: {every: 50, against: [local, proto-prior]}
