# The AFML paper's Table 2 at 80% support, in a size for two cores.
dataset: {name: cifar100, support: 0.8}
methods: [afml, fedmaml, fedper-meta, fedavg-ft, proto-prior, local]
rounds: 300
sweep: {dataset.zeta: [0.2, 0.8]}
evaluation: {every: 50, populations: [unseen]}
