# The AFML paper's Figure 2, users' accuracy by zeta, in a size for two cores.
dataset: {name: cifar100, support: 0.2}
methods: [afml, fedavg-ft]
rounds: 300
sweep: {dataset.zeta: [0, 0.5, 1]}
evaluation: {every: 50, populations: [unseen], against: fedavg-ft}
