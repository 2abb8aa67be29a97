"""The images and the LeNet that two of the notebooks train."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxdrop.data import load, load_digits


def images(full):
    """Fashion-MNIST or scikit-learn's digits, scaled to [0, 1], with one-hot labels."""
    data = load("/usr/share/datasets/fashion-mnist") if full else load_digits()
    return np.float32(data.x / data.x.max()), np.float32(data.y)


def _pooled(image):
    channels, side, _ = image.shape
    return image.reshape(channels, side // 2, 2, side // 2, 2).mean(axis=(2, 4))


class LeNet(eqx.Module):
    """Two convolutions with pooling, then dense layers."""

    convolutions: list
    dense: eqx.nn.MLP

    def __init__(self, key, pixels, width, depth, activation):
        first, second, third = jax.random.split(key, 3)
        options = {"kernel_size": 5 if pixels > 64 else 3, "padding": "SAME", "dtype": jnp.float32}
        self.convolutions = [
            eqx.nn.Conv2d(1, 6, key=first, **options),
            eqx.nn.Conv2d(6, 16, key=second, **options),
        ]
        self.dense = eqx.nn.MLP(pixels, 10, width, depth, activation, key=third, dtype=jnp.float32)

    def __call__(self, x):
        image = x.reshape(1, int(x.size**0.5), -1)
        for convolution in self.convolutions:
            image = _pooled(jax.nn.relu(convolution(image)))
        return self.dense(image.ravel())
