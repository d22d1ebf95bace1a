"""Train any ``torch.nn.Module``. This is the only part of sparktrain that imports torch."""

try:
    from sparktrain.torch.model import TorchModel
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("sparktrain.torch needs PyTorch. Install it: pip install torch.", name="torch") from None

__all__ = ["TorchModel"]
