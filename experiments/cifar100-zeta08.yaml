# The AFML paper's Table 2 at zeta 0.8 and 20% support, in a size for two cores, with our recipe
# beside it. The default rates of the paper's methods are the best of tuning/cifar100.yaml.
dataset: {name: cifar100, zeta: 0.8, support: 0.2}
methods: [afml, fedmaml, fedper-meta, fedavg-ft, proto-prior, local]
rounds: 300
seeds: [0, 1, 2]
evaluation: {every: 50, populations: [unseen], against: [local, afml]}
