# CIFAR-100 with the 13-layer network and the long schedule. It has not been run in full.
notebooks:
  cifar100:
    profile: gpu
    device: cuda
    checkpoints: [500, 2500, 4000, 10000]
    sigma: 1e-4
    draws: 7000
