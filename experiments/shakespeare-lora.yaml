# distilgpt2 on Shakespeare's roles: as it comes, with one adapter for all, and with one for each.
dataset:
  name: shakespeare
  partition: natural
  training_users: 20
  validation_users: 0
  unseen_users: 0
  max_characters: 6500
  window: 64
  validation_share: 0.15
model: {name: "hf:distilbert/distilgpt2", adapter: lora}
methods:
  - {name: lora-local, label: stock, epochs: 0}
  - {name: ffa-lora, label: shared, epochs: 0, batch_size: 2, local_steps: 5}
  - {name: lora, label: personal, after: shared, epochs: 2, batch_size: 2}
  - {name: lora-local, label: alone, epochs: 3, batch_size: 2}
rounds: 8
users_per_round: 5
evaluation: {every: 8, epochs: [0], populations: [seen], metrics: [perplexity], against: [stock, alone]}
save_personal_models: [seen]
runtime: {engine: inline}
