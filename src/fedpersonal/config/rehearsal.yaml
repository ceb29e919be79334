dataset: {name: digits, training_users: 30, validation_users: 6, unseen_users: 9}
methods: [{name: afml, inner_rate: 0.6, server_rate: 0.01}]
rounds: 3
users_per_round: 30
