# The closed-form head and the papers' methods on a frozen DINOv2-small. The users are few because
# embedding their images takes most of the time. The rates are from tuning/cifar100-dinov2.yaml.
dataset:
  name: cifar100
  training_users: 100
  validation_users: 20
  unseen_users: 30
  seen_test_examples: 1
model: {name: "hf:facebook/dinov2-small", image_size: 112}
methods:
  - lda
  - {name: afml, inner_rate: 2, server_rate: 2e-3, loss_after_epochs: 1}
  - {name: fedmaml, inner_rate: 0.3, server_rate: 2e-3, loss_after_epochs: 1}
  - {name: fedper-meta, inner_rate: 0.8, outer_rate: 1.5}
  - {name: fedavg-ft, local_epochs: 1, local_rate: 0.2, finetune_rate: 0.3}
  - proto-prior
  - class-means
  - ridge
rounds: 100
sweep: {dataset.zeta: [0.2, 0.8]}
evaluation: {every: 20, epochs: [0, 1, 5], populations: [unseen], against: [class-means]}
