"""Optimizers on tensors: sparktrain's own, and those of ``torch.optim``."""
