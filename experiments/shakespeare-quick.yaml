dataset: {name: shakespeare, zeta: 0.2, support: 0.2, window: 20, max_characters: 1050}
methods: [afml]
