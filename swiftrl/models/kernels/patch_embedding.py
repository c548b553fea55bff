"""The convolution of a tower that is given its patches already cut out."""

from torch import Tensor, nn
from torch.nn.functional import linear


def embed_patches(layer: nn.Conv3d, patches: Tensor) -> Tensor:
    """A kernel as large as its input makes a matrix product, which needs no plan for each number of patches."""
    if patches.shape[1:] != layer.weight.shape[1:] or any(layer.padding):
        return nn.Conv3d.forward(layer, patches)
    return linear(patches.flatten(1), layer.weight.flatten(1), layer.bias)[..., None, None, None]
