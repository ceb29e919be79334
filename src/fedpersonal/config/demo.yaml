# Each method's rates are its best of experiments/tuning/digits.yaml.
dataset: {name: digits}
methods:
  - {name: fedavg-ft, local_rate: 0.2, finetune_rate: 0.12}
  - {name: fedmaml, inner_rate: 0.3, server_rate: 0.03}
  - {name: fedper-meta, inner_rate: 0.3, outer_rate: 1}
  - {name: afml, inner_rate: 0.6, server_rate: 0.01}
  - {name: local, rate: 0.3, epochs: 100}
  - {name: nearest}
rounds: 100
