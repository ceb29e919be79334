# The AFML paper's Figure 2, with the settings of cifar100-table.yaml.
dataset: {name: cifar100, support: 0.2}
model: {size: full}
methods:
  - {name: fedavg-ft, batch_size: 100, local_rate: 0.01, finetune_rate: 0.01, server_rate: 0.001}
  - name: fedmaml
    <<: &plain {batch_size: 20, loss_after_epochs: 1, server_optimizer: sgd, clip_norm: null}
    inner_rate: 0.01
    server_rate: 0.01
  - {name: fedper-meta, batch_size: 20, inner_rate: 0.01, outer_rate: 0.01, clip_norm: null}
  - {name: afml, <<: *plain, shift_rate: 1e-4, inner_rate: 5e-4, server_rate: 1e-3}
rounds: 1500
sweep: {dataset.zeta: [0, 0.1, 0.2, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 1]}
