# Offline, in minutes: a live sweep on the embedded digits, and every figure from the records.
# The notebooks start in this order, so the slowest comes first.
notebooks:
  mnist:
    dataset: mnist-5k
    checkpoints: [100, 250, 500, 1000]
    draws: 1000
  ablations:
  cifar100:
  theory:
