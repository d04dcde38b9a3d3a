"""Training of the U-Net on synthetic scans.

Apart from `label_maps`, these modules need only PyTorch, numpy and scipy.
"""
