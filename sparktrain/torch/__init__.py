"""Train any ``torch.nn.Module``. This is the only part of sparktrain that imports torch."""

from sparktrain.errors import needing

with needing("torch", "sparktrain.torch"):
    from sparktrain.torch.model import TorchModel
    from sparktrain.torch.optim.optimizer import TorchOptimizer

__all__ = ["TorchModel", "TorchOptimizer"]
