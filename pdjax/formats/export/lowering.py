"""From a policy to the plain steps that exports are written from."""

import dataclasses
import math
from collections.abc import Iterator

import jax
import numpy as np
from numpy.typing import ArrayLike

from pdjax.errors import InputError, option, require_choice
from pdjax.formats.checks import check_arrays
from pdjax.formats.export.graph_lowering import lower_graph
from pdjax.formats.export.int8 import Grid, Scales
from pdjax.formats.export.layout import fields, seen_places
from pdjax.formats.export.steps import (
    Activation,
    Affine,
    Choose,
    Clip,
    Convolution,
    Dense,
    Gather,
    History,
    Leading,
    Norm,
    OneHot,
    Recur,
    Step,
)
from pdjax.formats.graph.policy import GraphNetwork
from pdjax.policy.encoders import NATURE, Encoders
from pdjax.policy.heads import Head
from pdjax.policy.networks import ACTIVATIONS, CNN, MLP, FeedForward, Params
from pdjax.policy.policy import Policy
from pdjax.policy.recurrent import FROM_INPUT, FROM_STATE, Recurrent
from pdjax.policy.spaces import Discrete


def require_exportable(policy: Policy, int8: bool = False) -> None:
    network = policy.network
    if isinstance(network, GraphNetwork):
        if int8:
            raise InputError(
                f"An imported graph is exported only as it is. Leave out {option('int8')}, or "
                "distil it into a built-in network and export that."
            )
        return
    module = network.module if isinstance(network, FeedForward | Recurrent) else None
    if not isinstance(module, MLP) or type(module) not in (MLP, CNN, Encoders):
        part = f"the Flax module {type(module).__name__}" if module else "a wrapped function"
        raise InputError(
            f"This policy's network is {part}, which cannot be exported. "
            "Distil it into a built-in network and export that."
        )
    require_choice("activation", module.activation, ACTIVATIONS)
    if isinstance(module, CNN) and module.convolutions and len(module.image) != 3:
        raise InputError(f"A CNN is exported for images with 3 axes, not for {module.image}.")
    try:
        check_arrays(policy)
    except InputError as error:
        raise InputError(f"Cannot export this policy: {error}") from None


def lower(policy: Policy, grid: Grid) -> list[Step]:
    """The layers in `grid` become int8."""
    require_exportable(policy, bool(grid))
    params = jax.tree.map(lambda x: np.asarray(x, np.float32), dict(policy.params))
    steps: list[Step] = []
    if policy.view.selection is not None:
        steps.append(Gather(seen_places(policy)))
    parts, frames, size = fields(policy.seen_space), policy.view.history, policy.seen_space.size
    if any(isinstance(field.space, Discrete) for field in parts):
        steps.append(OneHot(parts))
    if frames > 1:
        past = policy.padding
        steps.append(
            History(frames, size, None if past is None else _spread(past, frames - 1, size))
        )
    if policy.normalizer is not None:
        *terms, limit = (_spread(field, frames, size) for field in policy.normalizer)
        steps += [Affine(*terms), Clip(-limit, limit)]
    if policy.view.term_sizes:
        steps.append(Gather(policy.view.stack_order(size)))
    used_outputs = policy.action_space.size * policy.head.quantiles  # The rest is the spread.
    if isinstance(network := policy.network, GraphNetwork):
        flow = lower_graph(network, params, used_outputs, policy.history_size)
        return [*steps, flow, *_head_steps(policy.head)]
    module = policy.built_in
    assert module is not None
    if isinstance(network, Recurrent):
        layers = (_dense(params[name], grid.get(name)) for name in (FROM_INPUT, FROM_STATE))
        steps.append(Recur(network.cell, network.units, policy.history_size, *layers))
        if not network.skip:
            steps.append(Gather(np.arange(network.units)))
    if isinstance(module, CNN):
        steps += _image_steps(module, params, frames * size, grid)
    if isinstance(module, Encoders):
        steps += _encoder_steps(module, params, frames * size, grid)
    return [*steps, *_dense_steps(module, params, used_outputs, grid), *_head_steps(policy.head)]


def _spread(values: ArrayLike, frames: int, size: int) -> np.ndarray:
    return np.broadcast_to(np.asarray(values, np.float32), (frames, size)).ravel()


def _dense(layer: Params, scales: Scales | None, outputs: int | None = None) -> Dense:
    kernel = layer["kernel"].reshape(-1, layer["kernel"].shape[-1])
    bias = layer["bias"][:outputs] if "bias" in layer else None
    if scales is None:
        return Dense(kernel[:, :outputs], bias)
    return Dense(scales.whole(kernel)[:, :outputs].astype(np.int8), bias, scales.outputs[:outputs])


def _image_steps(module: CNN, params: Params, size: int, grid: Grid) -> list[Step]:
    pixels, channels_first = math.prod(module.image), module.channels_first
    steps: list[Step] = []
    channels = module.image[0 if channels_first else -1] if module.image else 1
    if channels_first and not module.convolutions:  # The channels still move to the end.
        copy = Dense(np.eye(channels, dtype=np.float32))
        steps.append(Convolution(copy, (pixels // channels, 1, channels), True, 1, 1))
    for index, (_, side, stride) in enumerate(module.convolutions):
        if index == 0:
            height, width = module.image[1:] if channels_first else module.image[:2]
            image = height, width, channels
        dense = _dense(params[f"conv_{index}"], grid.get(f"conv_{index}"))
        convolution = Convolution(dense, image, channels_first and index == 0, side, stride)
        steps += [convolution, Activation(module.activation)]
        image = convolution.result
    return [Leading(pixels, steps)] if steps and pixels < size else steps


def _encoder_steps(module: Encoders, params: Params, size: int, grid: Grid) -> Iterator[Step]:
    """From the last image to the first, each is moved to the front and encoded there."""
    (images, rest), encoded = module.places(size), 0
    yield Gather(np.hstack([*(places.ravel() for places in images[::-1]), rest]))
    for index in reversed(range(len(images))):
        shape, pixels, steps = images[index].shape, images[index].size, list[Step]()
        if encoded:
            order = np.arange(size)
            yield Gather(
                np.r_[order[encoded : encoded + pixels], order[:encoded], order[encoded + pixels :]]
            )
        for depth, (_, side, stride) in enumerate(NATURE):
            name = f"image_{index}_conv_{depth}"
            convolution = Convolution(
                _dense(params[name], grid.get(name)), shape, False, side, stride
            )
            steps, shape = [*steps, convolution, Activation("relu")], convolution.result
        name, features = f"image_{index}_dense", module.images[index][-1]
        steps += [_dense(params[name], grid.get(name)), Activation("relu")]
        yield from [Leading(pixels, steps)] if pixels < size else steps
        size, encoded = size - pixels + features, encoded + features


def _dense_steps(module: MLP, params: Params, outputs: int, grid: Grid) -> Iterator[Step]:
    def layer(name: str, outputs: int | None = None) -> Dense:
        dense = _dense(params[name], grid.get(name), outputs)
        return dataclasses.replace(dense, input_scales=grid[name].inputs) if name in grid else dense

    for index in range(len(module.hidden)):
        yield layer(f"layer_{index}")
        yield Activation(module.activation)
        if module.norm is not None:
            yield Norm(centered=module.norm == "layer")
        if module.norm == "layer":
            norm = params[f"norm_{index}"]
            yield Affine(scale=norm["scale"], offset=norm["bias"])
    yield layer(module.output_layer, outputs)
    if module.soft_limit is not None:
        yield Activation("softsign")
        yield Affine(scale=module.soft_limit)


def _head_steps(head: Head) -> Iterator[Step]:
    space = head.space
    if isinstance(space, Discrete):
        if head.quantiles > 1:  # Their sum ranks the choices as their mean does.
            yield Dense(np.tile(np.eye(space.size, dtype=np.float32), (head.quantiles, 1)))
        yield Choose(space)
        return
    if head.mean_limit is not None:
        yield Clip(-head.mean_limit, head.mean_limit)
    if head.bounding == "tanh":
        yield Activation("tanh")
    if head.bounding != "clip":
        center, radius = space.center_and_radius
        yield Affine(scale=radius, offset=center)
    yield Clip(*space.bounds)
