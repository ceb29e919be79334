# Our best recipe, with settings that were chosen on validation users.
dataset: {name: cifar100, support: 0.2}
methods: [{name: proto-prior, jitter: 2, mirror: true}]
rounds: 1000
sweep: {dataset.zeta: [0.2, 0.8]}
evaluation: {every: 100, populations: [unseen]}
