# Offline, in minutes: a live sweep on the embedded digits, and every figure from the records.
notebooks:
  theory:
  mnist:
    dataset: mnist-5k
    checkpoints: [100, 250, 500, 1000]
    draws: 1000
  cifar100:
  ablations:
