"""Writes tests/data/graphs: TorchScript and recurrent ONNX, and what torch answers for each.

Run it three times: with torch 1.7 for `old_*.pt`; with torch 2.5 and onnx for the other scripts,
which torch 2.16 no longer writes; and with torch 2.16 and rsl-rl-lib for `rsl_rl_*.onnx`.
"""

# TorchScript reads only the older forms of annotations.
# ruff: noqa: UP006, UP035, UP045

import io
import zipfile
from pathlib import Path
from typing import Dict, List, NamedTuple, Optional, Tuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as f

OUT = Path(__file__).parent / "graphs"
STEPS = 6


def mlp(*sizes):
    layers = [x for a, b in zip(sizes, sizes[1:]) for x in (nn.Linear(a, b), nn.ELU())]  # noqa: B905, RUF007
    return nn.Sequential(*layers[:-1])


class Normalizer(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("mean", torch.randn(1, size))
        self.register_buffer("std", 0.5 + torch.rand(1, size))
        self.eps = 0.01

    def forward(self, x):
        return (x - self.mean) / (self.std + self.eps)


class BufferedLstm(nn.Module):
    """As legged_gym and Isaac Lab export it, but saved in the middle of an episode."""

    def __init__(self):
        super().__init__()
        self.normalizer, self.rnn, self.actor = Normalizer(5), nn.LSTM(5, 4, 2), mlp(4, 6, 2)
        self.register_buffer("h", torch.randn(2, 1, 4))
        self.register_buffer("c", torch.randn(2, 1, 4))

    def forward(self, x):
        x, (h, c) = self.rnn(self.normalizer(x).unsqueeze(0), (self.h, self.c))
        self.h[:] = h
        self.c[:] = c
        return self.actor(x.squeeze(0))

    def begin(self):
        self.h.zero_()
        self.c.zero_()


class LearnedStart(nn.Module):
    """Its reset does not give zeros, and it replaces its buffers in place of writing to them."""

    def __init__(self):
        super().__init__()
        self.rnn, self.actor = nn.GRU(7, 4, batch_first=True), mlp(4, 2)
        self.first = nn.Parameter(torch.randn(1, 1, 4))
        self.register_buffer("h", torch.randn(1, 1, 4))
        self.register_buffer("last", torch.ones(1, 2))

    def forward(self, x):
        x, h = self.rnn(torch.cat([x, self.last], 1).unsqueeze(1), self.h)
        self.h = h
        self.last = self.actor(x[:, -1])
        return self.last

    @torch.jit.export
    def reset(self):
        self.h = self.first.detach().clone()
        self.last.zero_()

    def begin(self):
        self.reset()


class Stacking(nn.Module):
    """Frames in a buffer, under a convolution, with a count of steps."""

    def __init__(self):
        super().__init__()
        self.conv, self.actor = nn.Conv1d(3, 2, 2), mlp(9, 2)
        self.register_buffer("frames", torch.zeros(1, 4, 3))
        self.register_buffer("count", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        self.frames[:, :-1] = self.frames[:, 1:].clone()
        self.frames[:, -1] = x
        self.count += 1
        features = self.conv(self.frames.permute(0, 2, 1)).flatten(1)
        return self.actor(torch.cat([features, x * torch.sin(self.count * 0.5)], -1))


class Estimator(nn.Module):
    """As HIMLoco exports it."""

    def __init__(self):
        super().__init__()
        self.estimator, self.actor = mlp(12, 6, 5), mlp(9, 6, 2)

    def forward(self, history):
        parts = self.estimator(history)[:, 0:5]
        latent = f.normalize(parts[..., 2:], dim=-1, p=2.0)
        return self.actor(torch.cat((history[:, 0:4], parts[..., :2], latent), dim=1))


class Slices(nn.Module):
    """No layer reads the whole input."""

    def __init__(self):
        super().__init__()
        self.encoder, self.actor = mlp(6, 3), mlp(7, 2)

    def forward(self, x):
        return self.actor(torch.cat([x[:, :4], self.encoder(x[:, 4:10])], 1))


class FromTheEnd(Slices):
    def forward(self, x):
        return self.actor(torch.cat([x[:, :4], self.encoder(x[:, -6:])], 1))


class Rows(Slices):
    def forward(self, x):
        return self.encoder(x.view(-1, 6))


class AnyLength(Slices):
    def forward(self, x):
        return self.encoder(x.view(1, -1, 6)).mean(1)


class ExplicitLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.actor, self.critic = nn.LSTM(5, 4, 2), mlp(4, 2), mlp(4, 1)

    def forward(self, x, state: Optional[Tuple[Tensor, Tensor]] = None):
        y, last = self.rnn(x.unsqueeze(0), state)
        return self.actor(y[0]), self.critic(y[0]), last


class ExplicitCell(nn.Module):
    """Its outputs are not in the order of its inputs."""

    def __init__(self):
        super().__init__()
        self.cell, self.actor = nn.LSTMCell(5, 4), mlp(4, 2)

    def forward(self, x, a, b):
        a, b = self.cell(x, (a, b))
        return b, self.actor(a), a


class Answer(NamedTuple):
    mean: Tensor
    action: Tensor


class Camera(nn.Module):
    """As rsl_rl exports a CNN: a vector and a list of images."""

    def __init__(self):
        super().__init__()
        self.cnn = nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1, padding_mode="replicate"),
            nn.BatchNorm2d(4),
            nn.MaxPool2d(2),
            nn.Conv2d(4, 4, 2, stride=2, padding=1, groups=2),
            nn.GroupNorm(2, 4),
            nn.AvgPool2d(2, 1, 1),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )
        self.cnn[1].running_mean.normal_()
        self.normalizer, self.actor = Normalizer(3), mlp(7, 2)

    def forward(self, x, images: List[Tensor]):
        mean = self.actor(torch.cat([self.normalizer(x), self.cnn(images[0])], -1))
        return Answer(mean, mean.tanh())


class Keyed(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.actor = mlp(6, 3), mlp(7, 2)

    def forward(self, obs: Dict[str, Tensor]):
        return {"action": self.actor(torch.cat([obs["state"], self.encoder(obs["scan"])], 1))}


class Activations(nn.Module):
    def __init__(self):
        super().__init__()
        names = (
            "CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh Identity LeakyReLU "
            "LogSigmoid Mish PReLU ReLU ReLU6 RReLU SELU SiLU Sigmoid Softplus Softshrink Softsign "
            "Tanh Tanhshrink Dropout"
        )
        plain = [getattr(nn, name)() for name in names.split() if hasattr(nn, name)]
        others = [nn.ELU(0.3), nn.LeakyReLU(0.2), nn.Softplus(2, 1), nn.Threshold(0.1, -2.0)]
        norms = [nn.LayerNorm(6), nn.LayerNorm(6, 0.1, False), nn.Softmax(-1), nn.LogSoftmax(1)]
        self.layer, self.all = nn.Linear(3, 6), nn.ModuleList([*plain, *others, *norms])

    def forward(self, x):
        x, results = 4 * self.layer(x), []
        for each in self.all:
            results.append(each(x))
        return torch.cat(results, 1)


class Operations(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 6)
        self.register_buffer("order", torch.tensor([4, 0, 2]))
        self.register_buffer("mask", torch.tensor([True, False, True, True, False, False]))

    def forward(self, x):
        x = 3 * self.layer(x)
        grid, edited = x.view(2, 3), x.clone()
        a, b = x.chunk(2, 1)
        row = edited[0]
        edited[:, 1:3] *= 2  # `row` shares these numbers.
        edited[:, self.order] = a
        edited[edited > 1] = 0.5
        with torch.no_grad():
            total = torch.zeros(1, 3)
        for index in range(x.size(1) // 2):
            total += a.roll(index, 1) * float(index)
        results = [
            row,
            total,
            x[:, self.mask],
            x[0, x.argmax(1)],
            x.index_select(1, self.order).flip(1),
            x.gather(1, self.order[None]),
            grid.t().contiguous().view(-1),
            grid.mean(0) - grid.sum(1, keepdim=True),
            grid.max(1)[0] + grid.min(1)[1],
            grid.std(1) + grid.var(1, unbiased=False) + grid.norm(p=1, dim=1),
            grid @ grid.t(),
            torch.stack(x.split([3, 3], 1), 2).repeat(1, 1, 2),
            torch.where(a > b, a.abs().sqrt(), -b.exp()) + torch.atan2(a, b),
            a.clamp(min=0) + torch.max(a, b) + a.clamp(-1, 1) + (1 - a) / 2 + a**2 + a % 0.7,
            ((a > 0) & ~(b > 0)).float() + (a * 3).long() + torch.arange(3),
            f.pad(x, [1, 2], value=0.5),
            f.one_hot(x.argmax(1), 6).to(x.dtype),
            a.unsqueeze(1).expand(-1, 2, -1).masked_fill(grid[None] < 0, 7.0),
        ]
        return torch.cat([each.flatten() for each in results])[None]


class Sequence(nn.Module):
    """It reads a flat history as frames, and mixes experts."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(3, 2, batch_first=True, bidirectional=True)
        self.attention = nn.TransformerEncoderLayer(4, 2, 6)
        self.gate, self.experts = mlp(4, 3), mlp(4, 6)

    def forward(self, x):
        frames = self.rnn(x.view(x.shape[0], 5, -1))[0]
        last = self.attention(frames.transpose(0, 1))[-1]
        shares = self.gate(last).softmax(-1)
        return torch.einsum("be,bea->ba", shares, self.experts(last).view(-1, 3, 2))


class Unknown(nn.Module):
    def forward(self, x):
        return torch.lgamma(x)


class Branching(Slices):
    def forward(self, x):
        y = self.encoder(x)
        return y if bool(y.sum() > 0) else -y


class Counting(Slices):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.encoder(x) * self.calls


def explicit_lstm(module, obs, state):
    action, _, state = module(obs["x"], state)
    return action, state


def explicit_cell(module, obs, state):
    b, action, a = module(obs["x"], *(state or torch.zeros(2, 1, 4)))
    return action, (a, b)


def plain(module, obs, state):
    return module(*obs.values()), None


# name: how to make the module, the shapes of its observations, and how it takes a step.
CASES = {
    "activations": (Activations, {"x": (3,)}, plain),
    "buffered_lstm": (BufferedLstm, {"x": (5,)}, plain),
    "camera": (
        Camera,
        {"x": (3,), "images.0": (2, 6, 8)},
        lambda module, obs, _: (module(obs["x"], [obs["images.0"]])[1], None),
    ),
    "estimator": (Estimator, {"x": (12,)}, plain),
    "explicit_cell": (ExplicitCell, {"x": (5,)}, explicit_cell),
    "explicit_lstm": (ExplicitLstm, {"x": (5,)}, explicit_lstm),
    "from_the_end": (FromTheEnd, {"x": (13,)}, plain),
    "keyed": (
        Keyed,
        {"scan": (6,), "state": (4,)},
        lambda module, obs, _: (module(obs)["action"], None),
    ),
    "learned_start": (LearnedStart, {"x": (5,)}, plain),
    "operations": (Operations, {"x": (3,)}, plain),
    "rows": (Rows, {"x": (6,)}, plain),
    "sequence": (Sequence, {"x": (15,)}, plain),
    "slices": (Slices, {"x": (10,)}, plain),
    "stacking": (Stacking, {"x": (3,)}, plain),
}


def save_script(module, path):
    """Without the records for debugging, which hold the paths of source files."""
    buffer = io.BytesIO()
    torch.jit.save(module, buffer)
    with zipfile.ZipFile(buffer) as whole, zipfile.ZipFile(path, "w") as kept:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):
                kept.writestr(zipfile.ZipInfo(name), whole.read(name), zipfile.ZIP_DEFLATED)


def save_episode(module, shapes, step, path):
    obs = {name: 1.5 * torch.randn(STEPS, 1, *shape) for name, shape in shapes.items()}
    getattr(module, "begin", lambda: None)()
    actions, state = [], None
    with torch.no_grad():
        for index in range(STEPS):
            action, state = step(module, {name: x[index] for name, x in obs.items()}, state)
            actions.append(action[0].clone())
    arrays = {name: x[:, 0].numpy() for name, x in obs.items()}
    np.savez(path.with_suffix(".npz"), action=torch.stack(actions).numpy(), **arrays)


def write(name, case, convert):
    torch.manual_seed(0)
    make, shapes, step = CASES[case]
    module = make().eval()
    save_script(convert(module), OUT / f"{name}.pt")
    save_episode(module, shapes, step, OUT / f"{name}.pt")


def write_scripts():
    for name in CASES:
        write(name, name, torch.jit.script)
    write(
        "traced", "buffered_lstm", lambda x: torch.jit.trace(x, torch.ones(1, 5), check_trace=False)
    )
    write("frozen", "estimator", lambda x: torch.jit.freeze(torch.jit.script(x)))
    refused = {"any_length": AnyLength, "branching": Branching, "counting": Counting}
    for name, make in (refused | {"unknown": Unknown}).items():
        save_script(torch.jit.script(make()), OUT / f"{name}.pt")
    # With generated names, and the cell spelt out.
    module, path = ExplicitCell().eval(), OUT / "cell_traced.onnx"
    torch.onnx.export(module, (torch.ones(1, 5), torch.ones(1, 4), torch.ones(1, 4)), str(path))
    save_episode(module, {"x": (5,)}, explicit_cell, path)


def write_rsl_rl():
    import onnx
    from rsl_rl.models import RNNModel
    from tensordict import TensorDict

    def step(module, obs, state):
        action, *state = module(obs["obs"], *(state or module.get_dummy_inputs()[1:]))
        return action, [x for x in state if x is not None]

    for cell in ("gru", "lstm"):
        torch.manual_seed(0)
        obs = TensorDict({"policy": 1 + 2 * torch.randn(50, 5)}, [50])
        sizes = {"rnn_type": cell, "rnn_hidden_dim": 4, "rnn_num_layers": 2, "hidden_dims": [6]}
        model = RNNModel(obs, {"actor": ["policy"]}, "actor", 2, obs_normalization=True, **sizes)
        model.update_normalization(obs)
        module, path = model.as_onnx().eval(), OUT / f"rsl_rl_{cell}.onnx"
        names = {"input_names": module.input_names, "output_names": module.output_names}
        torch.onnx.export(module, module.get_dummy_inputs(), path, external_data=False, **names)
        saved = onnx.load(path)
        for node in saved.graph.node:
            del node.metadata_props[:]  # They hold the paths of source files.
        onnx.save(saved, path)
        save_episode(module, {"obs": (5,)}, step, path)


if __name__ == "__main__":
    OUT.mkdir(exist_ok=True)
    if torch.__version__.startswith("1."):
        write("old_lstm", "buffered_lstm", torch.jit.script)
    elif hasattr(torch.jit, "script"):
        write_scripts()
    else:
        write_rsl_rl()
