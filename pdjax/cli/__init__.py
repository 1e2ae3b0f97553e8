"""The command line: a thin shell over the library, which it imports only once it has a job."""

import contextlib
import dataclasses
import importlib.metadata
import json
import shlex
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn, TextIO

import tyro

import pdjax
from pdjax.cli.base import Command, LongCommand
from pdjax.cli.outputs import Output, check_apart, spare_name, writes
from pdjax.cli.policies import Collect, Distill, Evaluate, Export, Inspect, Play, Shrink, Train
from pdjax.cli.startup import compile_quickly, start_jax
from pdjax.cli.streams import divert_stdout, reader_may_leave
from pdjax.cli.stress import Stress
from pdjax.cli.sweeps import Sweep
from pdjax.cli.teams import MetaLearn, ModelOpponent, Teach, TrainTeam
from pdjax.errors import InputError, TrainingError, naming_flags
from pdjax.runtime.interrupts import Terminated, interruptible


def _run(command: Command) -> Output:
    check_apart(command.outputs())
    start_jax(command.hosts)
    try:
        return command.run()
    except BaseException as error:
        out = command.out if isinstance(command, LongCommand) else None
        best: Any = getattr(error, "policy", None)
        trained = isinstance(best, pdjax.Policy | pdjax.MultiTaskPolicy | pdjax.Team)
        if out is not None and trained and writes():
            pdjax.save(best, path := spare_name(out))
            _say(f"stopped early; the best so far is saved as {path}")
        raise


def _say(message: object) -> None:
    with reader_may_leave(sys.stderr):
        print(f"pdjax: {message}", file=sys.stderr)


def program() -> NoReturn:
    compile_quickly()
    code = 0
    with reader_may_leave(sys.stderr), reader_may_leave(sys.stdout):  # Of progress, and of help.
        code = _execute(_parse(None), divert_stdout())
    sys.exit(code)


def main(args: Sequence[str] | None = None) -> int:
    return _execute(_parse(args), sys.stdout)


def _parse(args: Sequence[str] | None) -> Command:
    if (words := list(sys.argv[1:] if args is None else args)) == ["--version"]:
        print("pdjax", importlib.metadata.version("pdjax"))
        sys.exit(0)
    command: Command = tyro.cli(
        Distill
        | Shrink
        | Sweep
        | Train
        | Collect
        | Evaluate
        | Stress
        | Export
        | Inspect
        | Play
        | TrainTeam
        | Teach
        | ModelOpponent
        | MetaLearn,
        args=args,
        prog="pdjax",
        description="Policy distillation in JAX. --version shows which release this is.",
        config=(tyro.conf.FlagCreatePairsOff,),
    )
    command.typed = shlex.join(["pdjax", *words])
    return command


def _execute(command: Command, results: TextIO) -> int:
    flags = [field.name for field in dataclasses.fields(command)]
    try:
        with interruptible(), contextlib.redirect_stdout(sys.stderr), naming_flags(flags):
            text, data = _run(command)
    except (InputError, TrainingError) as error:
        _say(error)
        return 2 if isinstance(error, InputError) else 1
    except OSError as error:  # Such as a full disk; or the user's simulator, so it says where.
        place = traceback.extract_tb(error.__traceback__)[-1]
        _say(f"{error} ({type(error).__name__} in {place.filename}, line {place.lineno})")
        return 1
    except KeyboardInterrupt as interrupt:
        terminated = isinstance(interrupt.__cause__ or interrupt, Terminated)
        return 128 + (signal.SIGTERM if terminated else signal.SIGINT)
    if writes():
        with reader_may_leave(results):
            print(json.dumps(data) if command.json else text, file=results)
    return 0
