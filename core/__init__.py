"""Unrolled networks for linear inverse problems, in plain PyTorch.

`config`, `data` and `evaluation.training_cost` do not import torch, so that planning starts quickly.
"""
