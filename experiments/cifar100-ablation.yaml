# Which of AFML's parts matter.
dataset: {name: cifar100, zeta: 0.2, support: 0.2}
methods:
  - afml
  - {name: fedmaml, label: head-only fedmaml, adapt: head, inner_rate: 0.3}
  - {name: afml, label: no alpha, latent_kl_weight: 0}
  - {name: afml, label: no beta, weight_kl_weight: 0}
  - {name: afml, label: no gamma, shift_rate: 0}
rounds: 300
evaluation: {every: 50, populations: [unseen], against: afml}
