dataset: {name: digits}
methods: [fedavg-ft, fedmaml, fedper-meta, afml, local]
rounds: 100
