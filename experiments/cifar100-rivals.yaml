# The rivals that a reviewer asks for, with the best settings of tuning/cifar100-rivals.yaml.
dataset: {name: cifar100, support: 0.2}
methods:
  - fedavg-ft
  - {name: fedper, local_rate: 0.14, finetune_rate: 0.12}
  - {name: fedrep, local_rate: 0.057, finetune_rate: 0.42}
  - {name: fedbabu, local_rate: 0.14, finetune_rate: 0.12}
  - {name: ditto, local_rate: 0.12, finetune_rate: 0.2, pull: 0.14}
  - {name: knn-per, after: fedavg-ft, nearest: 12, bandwidth: 1.2}
  - proto-maml
  - proto-prior
  - local
rounds: 300
sweep: {dataset.zeta: [0.2, 0.8]}
evaluation: {every: 50, against: [local, proto-prior]}
