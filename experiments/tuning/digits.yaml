# Chooses the demo's rates on validation users: twelve settings for each method.
dataset: {name: digits}
methods: [fedavg-ft, fedmaml, fedper-meta, afml, local]
rounds: 100
evaluation: {every: 50, populations: []}
sweep:
  methods.afml.inner_rate: [0.3, 0.6, 1.2]
  methods.afml.server_rate: [1e-3, 3e-3, 1e-2, 3e-2]
  methods.fedavg-ft.finetune_rate: [0.03, 0.06, 0.12]
  methods.fedavg-ft.local_rate: [0.03, 0.1, 0.2, 0.4]
  methods.fedmaml.inner_rate: [0.1, 0.17, 0.3]
  methods.fedmaml.server_rate: [3e-3, 6e-3, 1e-2, 3e-2]
  methods.fedper-meta.inner_rate: [0.1, 0.17, 0.3]
  methods.fedper-meta.outer_rate: [0.25, 0.5, 1, 2]
  methods.local.rate: [0.03, 0.1, 0.3, 0.6]
  methods.local.epochs: [20, 50, 100]
