# Chooses the rivals' settings on validation users, at the zeta and rounds of cifar100.yaml:
#   fedpersonal tune experiments/tuning/cifar100-rivals.yaml --trials 6
dataset: {name: cifar100, zeta: 0.2, support: 0.2}
methods: [fedper, fedrep, fedbabu, ditto, knn-per, proto-maml]
rounds: 60
evaluation: {every: 60, populations: []}
