# The AFML paper's FedAvg-FT at E = 10, where the paper has it converge.
dataset: {name: cifar100, zeta: 0.8, support: 0.2}
methods: [{name: fedavg-ft, local_epochs: 10}]
rounds: 300
evaluation: {every: 50, populations: [unseen]}
