"""Steps as C statements."""

import collections
from typing import Any, assert_never

import numpy as np

from pdjax.formats.export import c_dense, steps as ir
from pdjax.formats.export.c_program import LANES, Program, Vector, padded
from pdjax.formats.export.c_text import number
from pdjax.policy.spaces import Discrete

_ROLES = {"-": "center", "*": "scale", "+": "offset", "<": "low", ">": "high"}
_SIGNS = {"Add": "+", "Div": "/", "Mul": "*", "Sub": "-", "Equal": "==", "Greater": ">"}
_SIGNS |= {"GreaterOrEqual": ">=", "Less": "<", "LessOrEqual": "<="}
_EXPRESSIONS = {
    **{name: f"{name.lower()}f({{0}})" for name in ir.ELEMENTWISE},
    **{name: f"(float)({{0}} {sign} {{1}})" for name, sign in _SIGNS.items()},
    "Abs": "fabsf({0})",
    "Max": "{0} < {1} ? {1} : {0}",
    "Min": "{0} > {1} ? {1} : {0}",
    "Neg": "-{0}",
    "Pow": "powf({0}, {1})",
    "Round": "nearbyintf({0})",
    "Sign": "(float)(({0} > 0.0f) - ({0} < 0.0f))",
    "Where": "{0} != 0.0f ? {1} : {2}",
}
_COMBINED_BY = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}


def apply_all(c: Program, x: Vector, steps: list[ir.Step]) -> Vector:
    for step in steps:
        x = _apply(c, x, step)
    return x


def _apply(c: Program, x: Vector, step: ir.Step) -> Vector:
    match step:
        case ir.Gather():
            y, places = c.vector(len(step.indices)), step.indices
            table = c.table("seen", places.astype(np.min_scalar_type(places.max())))
            c.each(y.size, f"{y.name}[i] = {x.name}[{table}[i]];")
            return y
        case ir.History():
            return _history(c, x, step)
        case ir.Recur():
            return _recur(c, x, step)
        case ir.Flow():
            return _flow(c, x, step)
        case ir.OneHot():
            return _one_hot(c, x, step)
        case ir.Affine():
            value = f"{x.name}[i]"
            for operator, operand in step.terms():
                value = f"({value} {operator} {c.operand(_ROLES[operator], operand)})"
            return _replace(c, x, value[1:-1]) if step.terms() else x
        case ir.Clip():
            for operator, operand in step.terms():
                bound = c.operand(_ROLES[operator], operand)
                x = _replace(c, x, f"{x.name}[i] {operator} {bound} ? {bound} : {x.name}[i]")
            return x
        case ir.Dense():
            if step.input_scales is not None:
                x = _apply(c, x, ir.Affine(scale=step.input_scales))
            return c_dense.apply(c, x, step)
        case ir.Convolution():
            return _convolve(c, x, step)
        case ir.Activation():
            x = x if x.local else _replace(c, x, f"{x.name}[i]")
            c.activations.append(step.name)
            c.write(f"apply_{step.name}({x.name}, {padded(x.size) // LANES});")
            return x
        case ir.Norm():
            return _norm(c, x, step.centered)
        case ir.Leading():
            start = apply_all(c, x._replace(size=step.size, local=False), step.steps)
            y = c.vector(start.size + x.size - step.size)
            c.each(start.size, f"{y.name}[i] = {start.name}[i];")
            c.each(x.size - step.size, f"{y.name}[{start.size} + i] = {x.name}[{step.size} + i];")
            return y
        case ir.Choose():
            return _choose(c, x, step.space)
        case _:
            assert_never(step)


def _replace(c: Program, x: Vector, value: str) -> Vector:
    y = x if x.local else c.vector(x.size)
    c.each(x.size, f"{y.name}[i] = {value};")
    return y


def _one_hot(c: Program, x: Vector, step: ir.OneHot) -> Vector:
    y, filled = c.vector(sum(field.space.size for field in step.fields)), 0
    for _, space, offset, size in step.fields:
        if not isinstance(space, Discrete):
            c.each(size, f"{y.name}[{filled} + i] = {x.name}[{offset} + i];")
            filled += size
            continue
        for position, count in enumerate(np.ravel(space.count).tolist(), offset):
            matches = f"{x.name}[{position}] == (float)({space.start:d} + i)"
            c.each(count, f"{y.name}[{filled} + i] = {matches} ? 1.0f : 0.0f;")
            filled += count
    return y


def _history(c: Program, x: Vector, step: ir.History) -> Vector:
    y, earlier = c.vector(step.frames * x.size), (step.frames - 1) * x.size
    past = f"{x.name}[i % {x.size}]"
    if step.padding is not None:
        past = c.operand("padding", step.padding if step.padding.any() else np.zeros(()))
    c.each(earlier, f"{y.name}[i] = memory[{earlier}] != 0.0f ? memory[i] : {past};")
    c.each(x.size, f"{y.name}[{earlier} + i] = {x.name}[i];")
    c.each(earlier, f"memory[i] = {y.name}[{x.size} + i];")
    c.write(f"memory[{earlier}] = 1.0f;")
    return y


def _recur(c: Program, x: Vector, step: ir.Recur) -> Vector:
    units, state = step.units, Vector(f"(memory + {step.offset})", step.units, local=False)
    drive = _apply(c, x._replace(local=False), step.from_input).name
    echo = _apply(c, state, step.from_state).name
    y = c.vector(units + x.size)
    gates = [f"{drive}[{k * units} + i] + {echo}[{k * units} + i]" for k in range(4)]
    output, new = f"{state.name}[i]", f"{y.name}[i]"
    if step.cell == "gru":
        echoed = f"logistic({gates[0]}) * {echo}[{2 * units} + i]"
        c.each(units, f"{new} = squash({drive}[{2 * units} + i] + {echoed});")
        c.each(units, f"{new} += logistic({gates[1]}) * ({output} - {new});")
    else:
        cell = f"{state.name}[{units} + i]"
        c.each(units, f"{new} = logistic({gates[0]}) * squash({gates[2]});")
        c.each(units, f"{cell} = logistic({gates[1]}) * {cell} + {new};")
        c.each(units, f"{new} = logistic({gates[3]}) * squash({cell});")
    c.each(units, f"{output} = {new};")
    c.each(x.size, f"{y.name}[{units} + i] = {x.name}[i];")
    return y


def _flow(c: Program, x: Vector, step: ir.Flow) -> Vector:
    registers = {0: x, 1: Vector(f"(memory + {step.offset})", step.memory_size)}
    uses = collections.Counter(
        operand.register
        for operation in step.operations.values()
        for operand in operation.operands
        if isinstance(operand, ir.Span)
    )

    def read(operand: ir.Span | np.ndarray) -> Any:
        """A step may write over a vector that nothing else reads."""
        if not isinstance(operand, ir.Span):
            return operand
        (register, start, size), whole = operand, registers[operand.register]
        is_own = register > 1 and uses[register] == 1 and size == whole.size and whole.local
        return Vector(f"({whole.name} + {start})" if start else whole.name, size, is_own)

    for register, (kind, operands, size) in step.operations.items():
        registers[register] = _operate(c, kind, [*map(read, operands)], size)
    if step.next_memory is not None:
        c.each(step.memory_size, f"{registers[1].name}[i] = {registers[step.next_memory].name}[i];")
    return registers[step.result]


def _operate(c: Program, kind: ir.Step | str, operands: list[Any], size: int) -> Vector:
    if not isinstance(kind, str):
        return _apply(c, operands[0], kind)
    if kind == "Constant":
        return Vector(c.table("constant", operands[0]), size, local=False)
    y, filled = c.vector(size), 0
    if kind == "Join":
        for part in operands:
            c.each(part.size, f"{y.name}[{filled} + i] = {part.name}[i];")
            filled += part.size
    elif kind in ir.REDUCTIONS:
        _reduce(c, kind, operands[0], y)
    else:
        terms = (
            f"{x.name}[i]" if isinstance(x, Vector) else c.operand("operand", x) for x in operands
        )
        c.each(size, f"{y.name}[i] = {_EXPRESSIONS[kind].format(*terms)};")
    return y


def _reduce(c: Program, kind: str, x: Vector, y: Vector) -> None:
    length = x.size // y.size
    with c.block(c.loop("j", y.size)):
        c.write(f"const float *run = {x.name} + j * {length};")
        if kind == "ArgMax":
            c.write(
                "int32_t best = 0;",
                f"{c.loop('i', length, 1)} best = run[i] > run[best] ? i : best;",
            )
        else:
            combined = _EXPRESSIONS[_COMBINED_BY[kind]].format("best", "run[i]")
            c.write("float best = run[0];", f"{c.loop('i', length, 1)} best = {combined};")
        c.write(f"{y.name}[j] = (float)best;")


def _convolve(c: Program, x: Vector, step: ir.Convolution) -> Vector:
    (height, width, channels), (rows, columns, outputs) = step.image, step.result
    y = c.vector(rows * columns * outputs)
    pixel = f"(row * {step.stride} + down) * {width} + column * {step.stride} + across"
    source = f"i * {height * width} + pixel" if step.channels_first else f"pixel * {channels} + i"
    with c.block(f"{c.loop('row', rows)} {c.loop('column', columns)}"):
        patch = c.vector(len(step.dense.kernel))
        with c.block(f"{c.loop('down', step.side)} {c.loop('across', step.side)}"):
            c.write(f"const int32_t pixel = {pixel};")
            target = f"(down * {step.side} + across) * {channels} + i"
            c.each(channels, f"{patch.name}[{target}] = {x.name}[{source}];")
        sums = c_dense.apply(c, patch, step.dense)
        c.each(outputs, f"{y.name}[(row * {columns} + column) * {outputs} + i] = {sums.name}[i];")
    return y


def _norm(c: Program, x: Vector, centered: bool) -> Vector:
    with c.block():
        c.write("float sum = 0.0f;")
        if centered:
            c.write(f"{c.loop('i', x.size)} sum += {x.name}[i];")
            c.each(x.size, f"{x.name}[i] -= sum / {number(x.size)};")
            c.write("sum = 0.0f;")
        c.write(
            f"{c.loop('i', x.size)} sum += {x.name}[i] * {x.name}[i];",
            f"sum = 1.0f / sqrtf(sum / {number(x.size)} + {number(ir.NORM_EPSILON)});",
        )
        c.each(x.size, f"{x.name}[i] *= sum;")
    return x


def _choose(c: Program, x: Vector, space: Discrete) -> Vector:
    counts, first = np.ravel(space.count).tolist(), 0
    y = c.vector(len(counts))
    for position, count in enumerate(counts):
        with c.block():
            c.write(
                f"int32_t best = {first};",
                f"{c.loop('i', first + count, first + 1)} "
                f"best = {x.name}[i] > {x.name}[best] ? i : best;",
                f"{y.name}[{position}] = (float)({space.start - first:d} + best);",
            )
        first += count
    return y
