# The AFML paper's Figure 1, with the settings of shakespeare-table.yaml.
dataset: {name: shakespeare, support: 0.2}
model: {size: full}
methods:
  - {name: fedavg-ft, batch_size: 20, local_rate: 0.001, finetune_rate: 0.001, server_rate: 0.001}
  - name: fedmaml
    <<: &plain {batch_size: 16, loss_after_epochs: 1, server_optimizer: sgd, clip_norm: null}
    inner_rate: 0.01
    server_rate: 0.1
  - {name: fedper-meta, batch_size: 16, inner_rate: 0.01, outer_rate: 0.1, clip_norm: null}
  - {name: afml, <<: *plain, shift_rate: 1e-4, inner_rate: 5e-4, server_rate: 1e-3}
rounds: 1500
sweep: {dataset.zeta: [0, 0.2, 0.4, 0.6, 0.8, 1]}
