# Retrains everything on the real data, at the paper's scale, into outputs/remake/.
remake: true  # no committed record is read, but for those of the pretrained network
notebooks:
  mnist:
    dataset: mnist
    checkpoints: [500, 3000, 10000, 30000]
    sigma: 1e-4
    draws: 7000
    epochs: 120
    seed: [0, 1, 2]
  cifar100:
    profile: cpu
    checkpoints: [500, 2500, 4000, 10000]
    sigma: 1e-4
    draws: 7000
    control: true
    seed: [0, 1, 2]
  ablations:
