# Our recipe on the users, seeds and rounds of cifar100-zeta02.yaml and cifar100-zeta08.yaml. Like
# the methods there, it changes no image.
dataset: {name: cifar100, support: 0.2}
methods: [proto-prior, local]
rounds: 300
seeds: [0, 1, 2]
sweep: {dataset.zeta: [0.2, 0.8]}
evaluation: {every: 50, populations: [unseen]}
