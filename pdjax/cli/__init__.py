"""The command line: a thin shell over the library, which it imports only once it has a job."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

import tyro

import pdjax
from pdjax.cli.base import Command, LongCommand
from pdjax.cli.outputs import Output, spare_name, writes
from pdjax.cli.policies import Collect, Distill, Evaluate, Export, Play, Shrink, Train
from pdjax.cli.startup import compile_quickly, start_jax
from pdjax.cli.sweeps import Sweep
from pdjax.cli.teams import MetaLearn, ModelOpponent, Teach, TrainTeam
from pdjax.errors import InputError, Interrupted, TrainingError, naming_flags
from pdjax.runtime.interrupts import repeating_lost_interrupts


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Simulators print from C, which would end up in a script's JSON."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _run(command: Command) -> Output:
    start_jax(command.hosts)
    try:
        return command.run()
    except Interrupted as interrupted:
        out = command.out if isinstance(command, LongCommand) else None
        if out is not None and interrupted.policy is not None and writes():
            pdjax.save(interrupted.policy, path := spare_name(out))
            print(f"pdjax: interrupted; the best so far is saved as {path}", file=sys.stderr)
        raise


def program() -> NoReturn:
    compile_quickly()
    sys.exit(main())


def main(args: Sequence[str] | None = None) -> int:
    command = tyro.cli(
        Distill
        | Shrink
        | Sweep
        | Train
        | Collect
        | Evaluate
        | Export
        | Play
        | TrainTeam
        | Teach
        | ModelOpponent
        | MetaLearn,
        args=args,
        prog="pdjax",
        description="Policy distillation in JAX.",
        config=(tyro.conf.FlagCreatePairsOff,),
    )
    flags = [field.name for field in dataclasses.fields(command)]
    try:
        with repeating_lost_interrupts(), _stdout_to_stderr(), naming_flags(flags):
            text, data = _run(command)
    except (InputError, TrainingError, OSError) as error:
        print(f"pdjax: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    if writes():
        print(json.dumps(data) if command.json else text)
    return 0
