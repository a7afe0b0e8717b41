# Retrains everything on the real data, at the paper's scale, and rewrites the records.
recompute: true
sigma: 1e-4
draws: 7000
notebooks:
  mnist:
    dataset: mnist
    checkpoints: [500, 3000, 10000, 30000]
    epochs: 120
  cifar100:
    profile: cpu
    checkpoints: [500, 2500, 4000, 10000]
    control: true
