"""Which of a graph's outputs is the next value of which input, where the graph leaves no doubt."""

import collections
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from pdjax.formats.graph.cells import STATES
from pdjax.formats.graph.program import RESHAPING, Node

_MOVING = RESHAPING | {"Concat", "Gather", "Slice", "Split", "Transpose"}
_MASKING = {"Mul", "Where"}  # As a start flag clears a state.
_DIRECTIONS = {"in", "input", "inputs", "out", "output", "outputs", "next", "new", "prev", "old"}


class Flows:
    """Where values go through a graph's nodes."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._makers = {name: node for node in nodes for name in node.outputs}
        self._readers = collections.defaultdict(list)
        for node in nodes:
            for name in filter(None, node.inputs):
                self._readers[name].append(node)

    def onward(self, names: Iterable[str], through: Collection[str] | None = None) -> set[str]:
        """With all that they become through those operators, or through any."""
        found = set(waiting := list(names))
        while waiting:
            for node in self._readers[waiting.pop()]:
                if through is None or node.operator in through:
                    waiting += (new := set(node.outputs) - found - {""})
                    found |= new
        return found

    def _reading(self, names: Iterable[str], operator: str) -> list[Node]:
        return [node for name in names for node in self._readers[name] if node.operator == operator]

    def _is_from(self, name: str, operator: str) -> bool:
        """Looking back past moves, and past the subtraction in `1 - gate`."""
        for _ in range(8):
            if (node := self._makers.get(name)) is None or node.operator not in _MOVING | {"Sub"}:
                break
            name = node.inputs[node.operator == "Sub"]
        return node is not None and node.operator == operator

    def after_cell(self, name: str) -> set[str]:
        """The values that hold what a recurrent operator makes of the state `name`."""
        held, lasts = self.onward([name], _MOVING | _MASKING), set[str]()
        for operator, positions in STATES.items():
            for node in self._reading(held, operator):
                for position, result in positions.items():
                    if held.intersection(node.inputs[position : position + 1]):
                        lasts.update(node.outputs[result : result + 1])
        return self.onward(lasts - {""}, _MOVING)

    def after_gate(self, name: str) -> set[str]:
        """The same for a cell that is spelt out: a sigmoid keeps part, and more is added to it."""
        held = self.onward([name], _MOVING | _MASKING)
        held |= {node.outputs[0] for node in self._reading(held, "Sub")}
        gated = [
            node.outputs[0]
            for node in self._reading(held, "Mul")
            if any(self._is_from(x, "Sigmoid") for x in node.inputs if x not in held)
        ]
        sums = self._reading(self.onward(gated, _MOVING), "Add")
        return self.onward((node.outputs[0] for node in sums), _MOVING)

    def after_output_gate(self, cell: Collection[str]) -> set[str]:
        """The output of an LSTM that is spelt out, from the values that hold its cell state."""
        squashed = self.onward((x.outputs[0] for x in self._reading(cell, "Tanh")), _MOVING)
        shown = [
            node.outputs[0]
            for node in self._reading(squashed, "Mul")
            if any(self._is_from(x, "Sigmoid") for x in node.inputs)
        ]
        return self.onward(shown, _MOVING)


def cell_inputs(nodes: Sequence[Node], names: Iterable[str]) -> set[str]:
    """Those of `names` that are the state of a recurrent operator."""
    flows = Flows(nodes)
    return {name for name in names if flows.after_cell(name)}


def stem(name: str) -> tuple[str, ...]:
    """A name without the words for a direction, so that `h_in` and `h_out` have the same."""
    words = re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return tuple(word for word in words if word not in _DIRECTIONS)


def unique_pairs[T](options: Mapping[str, Collection[T]]) -> dict[str, T]:
    """The inputs that have one option, which is no other's only one."""
    single = {name: next(iter(found)) for name, found in options.items() if len(found) == 1}
    counts = collections.Counter(single.values())
    return {name: found for name, found in single.items() if counts[found] == 1}
