# CIFAR-100 with a trained head on DINOv2's frozen features. It needs `pip install "hcnb[pretrained]"`.
notebooks:
  ../notebooks/pretrained.ipynb:
    checkpoints: [500, 2500, 4000, 10000]
    sigma: 1e-4
    draws: 7000
    backbone: facebook/dinov2-small  # or a folder that holds it
