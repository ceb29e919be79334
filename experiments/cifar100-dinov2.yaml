# The closed-form head and the papers' methods on a frozen DINOv2-small. The users are few because
# embedding their 24,000 images takes most of the time. The rates are from tuning/cifar100-dinov2.yaml.
dataset:
  name: cifar100
  training_users: 100
  validation_users: 20
  unseen_users: 30
  seen_test_examples: 1
model: {name: "hf:facebook/dinov2-small", image_size: 112}
methods: [lda, class-means, ridge]
rounds: 60
sweep: {dataset.zeta: [0.2, 0.8]}
evaluation: {every: 20, epochs: [0, 1], populations: [unseen], against: [class-means]}
