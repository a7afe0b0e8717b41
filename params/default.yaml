# Offline, in minutes: a live sweep on the embedded digits, and every figure from the records.
# Workers start from the end of this list, so the slowest notebook comes last.
notebooks:
  theory:
  cifar100:
  ablations:
  mnist:
    dataset: mnist-5k
    checkpoints: [100, 250, 500, 1000]
    draws: 1000
