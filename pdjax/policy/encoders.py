"""An MLP behind one convolutional encoder for each image, as Stable-Baselines3 builds them."""

import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.policy.networks import MLP

NATURE = (32, 8, 4), (64, 4, 2), (64, 3, 1)  # The convolutions of Mnih et al. (2015).
Encoded = tuple[int, int, int, int, int]  # Offset in a frame, height, width, channels, features.


class Encoders(MLP):
    """Image `i` passes through `image_i_conv_0` to `_2` and `image_i_dense`, each with a ReLU.

    Its `frames` are stacked as channels. The MLP reads every image's features, then the rest.
    """

    images: tuple[Encoded, ...] = ()
    frames: int = 1

    @nn.nowrap
    def places(self, size: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Of `size` flat inputs: each image's, as `[height, width, channels]`, and the others."""
        frames, images = np.arange(size).reshape(self.frames, -1), []
        for offset, *shape, _ in self.images:
            pixels = frames[:, offset : offset + math.prod(shape)].reshape(-1, *shape)
            images.append(np.concatenate(pixels, axis=-1))
        return images, np.setdiff1d(frames, np.hstack([[], *map(np.ravel, images)]))

    def _features(self, inputs: Array) -> Array:
        (images, rest), features = self.places(inputs.shape[-1]), []
        for index, places in enumerate(images):
            maps = inputs.reshape(-1, inputs.shape[-1])[:, places]
            for depth, (channels, side, stride) in enumerate(NATURE):
                name = f"image_{index}_conv_{depth}"
                maps = nn.relu(nn.Conv(channels, (side, side), stride, "VALID", name=name)(maps))
            dense = nn.Dense(self.images[index][-1], name=f"image_{index}_dense")
            features.append(nn.relu(dense(maps.reshape(*inputs.shape[:-1], -1))))
        return jnp.concatenate([*features, inputs[..., rest]], axis=-1)
