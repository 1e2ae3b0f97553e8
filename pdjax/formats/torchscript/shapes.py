"""Finding the shapes of a module's inputs, which TorchScript does not record, from its layers."""

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping

from pdjax.errors import InputError
from pdjax.formats.graph.program import MisfitError
from pdjax.formats.graph.wiring import ask
from pdjax.formats.torchscript.step import Step
from pdjax.formats.torchscript.tensors import SizeError, UnsupportedError
from pdjax.policy.spaces import Shape

MAX_TRIALS = 100
# Tried first: wide enough for any slice of a vector, and with many divisors for any reshaping.
_WIDE = 10_080
Shapes = dict[str, Shape]


class Search:
    """A layer that is given the wrong size says which it needs, which leads to the next trial."""

    def __init__(self, new_step: Callable[[], Step], given: Mapping[str, Shape]) -> None:
        self._new_step, self._given = new_step, given

    def attempt(self, shapes: Shapes) -> tuple[Step, Exception | None]:
        step = self._new_step()
        try:
            step.run(lambda name: shapes.get(name, (1, *self._given.get(name, (_WIDE,)))))
        except MisfitError as error:
            return step, error
        except InputError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            return step, error
        return step, None

    def find(self) -> Step:
        """A trace that goes through."""
        order, tried = itertools.count(), list[Shapes]()
        waiting: list[tuple[int, int, Shapes]] = [(0, 0, {})]
        furthest: tuple[int, Step, Exception] | None = None
        while waiting and len(tried) < MAX_TRIALS:
            if (shapes := heapq.heappop(waiting)[2]) in tried:
                continue
            step, error = self.attempt(shapes)
            if error is None:
                return step
            tried.append(shapes := step.shapes)
            progress = len(step.trace.builder.types)
            if furthest is None or progress > furthest[0]:
                furthest = progress, step, error
            for rank, name, shape in self._proposals(shapes, error):
                priority = -progress if rank else 0
                heapq.heappush(waiting, (priority, next(order), shapes | {name: shape}))
        assert furthest is not None
        _, step, error = furthest
        cause = str(error).partition(" Export the policy")[0].rstrip(".")
        if not step.inputs.keys() - self._given.keys():
            raise UnsupportedError(f"fails on inputs of {step.shapes} ({cause})")
        raise self._asking(step, f"No vector fits its layers ({cause}).")

    def _proposals(self, shapes: Shapes, error: Exception) -> Iterator[tuple[bool, str, Shape]]:
        """With whether each comes from what a layer said."""
        for name, shape in shapes.items():
            if name in self._given:
                yield False, name, self._given[name]
                continue
            if isinstance(error, SizeError) and name in error.sources:
                if error.shape is not None:
                    yield from ((True, name, error.shape[cut:]) for cut in (0, 1))
                shifted = shape[-1] + error.wanted - error.found
                scaled = round(shape[-1] * error.wanted / max(error.found, 1))
                for size in filter(lambda size: 0 < size <= 16 * _WIDE, (shifted, scaled)):
                    yield True, name, (*shape[:-1], size)
            if shape[-1:] == (_WIDE,):
                yield from ((False, name, (*batch, _WIDE)) for batch in ((), (1, 1)))

    def settled(self, step: Step, needed: Collection[str], has_memory: bool) -> Shapes:
        """The step's shapes, if the layers allow no others for the inputs that are `needed`."""
        shapes = dict(step.shapes)
        unstated = [name for name in shapes if name in needed and name not in self._given]
        for name in unstated:
            if len(shapes[name]) > 2 and not has_memory:
                raise self._asking(step, f"Its input {name} is a sequence, of any length.")
            shapes[name] = (*shapes[name][:-1], self._only_size(step, name))
        for a, b in itertools.permutations(unstated, 2):
            traded = {a: _grown(shapes[a], 1), b: _grown(shapes[b], -1)}
            if traded[b][-1] > 0 and self._reads_whole(shapes | traded, a):
                raise self._asking(step, f"Its layers fix only the size of {a} and {b} together.")
        return shapes

    def _only_size(self, step: Step, name: str) -> int:
        """Of an input's last axis."""
        (*batch, size), reach = step.shapes[name], step.inputs[name].storage.reach
        is_whole = reach == math.prod(step.shapes[name])
        for other in (size + 1, size - 1, 2 * size):
            trial, error = self.attempt(step.shapes | {name: (*batch, other)})
            if error is not None or other < 2 or (other < size and not is_whole):
                continue
            if not is_whole and reach == trial.inputs[name].storage.reach:
                return reach  # Only slices of it are read, and they do not move.
            rows, other_rows = (
                math.prod(filter(None, (x.outputs[0].shape or ())[:-1])) for x in (step, trial)
            )
            if other == 2 * size and other_rows == 2 * rows:
                return size // rows  # It cuts its input into observations.
            raise self._asking(step, f"Its layers take an input {name} of more than one size.")
        return size

    def _reads_whole(self, shapes: Shapes, name: str) -> bool:
        step, error = self.attempt(shapes)
        return error is None and step.inputs[name].storage.reach == math.prod(shapes[name])

    def _asking(self, step: Step, cause: str) -> InputError:
        example = {name: list(self._given.get(name, (48,))) for name in step.inputs}
        return InputError(
            f"TorchScript does not record the shapes of inputs. {cause} State them without the "
            f"batch axis, as in {ask('input_shapes', example)}, or pass the live module."
        )


def _grown(shape: Shape, by: int) -> Shape:
    return *shape[:-1], shape[-1] + by
