# Our best recipe, with its default settings, which were chosen on validation users.
dataset: {name: cifar100, support: 0.2}
methods: [proto-prior]
rounds: 1000
sweep: {dataset.zeta: [0.2, 0.8]}
evaluation: {every: 100, populations: [unseen]}
