"""The back end for CUDA: PyTorch tensors and Triton kernels."""

from echoic.backends.torch.backend import TorchBackend

__all__ = ["TorchBackend"]
