# Chooses the rates of cifar100-quick.yaml: four settings for each method, on validation users.
dataset: {name: cifar100, zeta: 0.2, support: 0.2}
methods: [afml, fedavg-ft, fedmaml, fedper-meta, local]
rounds: 60
evaluation: {every: 60, populations: []}
sweep:
  methods.afml.inner_rate: [0.3, 0.6]
  methods.afml.server_rate: [3e-3, 6e-3]
  methods.fedavg-ft.finetune_rate: [0.03, 0.1]
  methods.fedavg-ft.local_rate: [0.003, 0.02]
  methods.fedmaml.inner_rate: [0.15, 0.3]
  methods.fedmaml.server_rate: [1e-3, 3e-3]
  methods.fedper-meta.inner_rate: [0.15, 0.3]
  methods.fedper-meta.outer_rate: [0.1, 0.5]
  methods.local.rate: [0.03, 0.1]
  methods.local.epochs: [20, 50]
