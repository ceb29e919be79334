# The AFML paper's four methods on CIFAR-100, in a size for two cores. The default rates are the
# best of tuning/cifar100.yaml.
dataset: {name: cifar100, zeta: 0.2, support: 0.2}
methods: [afml, fedavg-ft, fedmaml, fedper-meta]
rounds: 300
evaluation: {every: 50, populations: [unseen]}
