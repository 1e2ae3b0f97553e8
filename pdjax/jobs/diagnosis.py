"""Why a student falls short of its teacher, from its errors on several kinds of states."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.core.rollout import Actor, RolloutState, Sensed, Trajectory, rows, unroll
from pdjax.core.seeds import Stream, stream_key
from pdjax.core.store import Store
from pdjax.core.teacher import Teacher, as_teacher
from pdjax.distillation.actors import collecting_actor, no_dart_noise
from pdjax.distillation.config import SupervisedConfig
from pdjax.distillation.supervised import supervised_distillation
from pdjax.envs.base import Env
from pdjax.errors import option
from pdjax.jobs.phases import trained_aside
from pdjax.jobs.stages import StagedJob
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import ActionSpace, Box
from pdjax.reports.results import Diagnosis, DistillResult
from pdjax.runtime.context import Runtime
from pdjax.runtime.progress import Progress

SHORT = 0.9  # A student that keeps less is diagnosed.
_CLEARLY = 2.0  # One error, as a multiple of another.
_MOST_STEPS = 1000
_STORED_ROWS, _LARGER_ROUNDS, _LARGER_WIDTHS = 4096, 16, (64, 512)


class _Errors(NamedTuple):
    teachers_states: float
    own_states: float


def diagnosed(
    runtime: Runtime,
    result: DistillResult,
    teachers: Sequence[Policy],
    job: StagedJob,
    progress: Progress,
) -> DistillResult:
    """With its diagnosis, and the time and steps that it took."""
    config, (env,), teacher = job.config, job.envs, as_teacher(teachers)
    key, steps = stream_key(job.seed, Stream.VALIDATION), result.plan.sequential_steps
    following = config.with_options(actor="student")
    if config.is_wide:  # Whole episodes of a few environments tell enough.
        few = max(SupervisedConfig().num_envs, len(teachers))
        following = dataclasses.replace(following, num_envs=few, steps_per_round=128, plan="narrow")

    def error(function: Any, *arguments: Any) -> float:
        return float(runtime.compiler.call(function, *arguments, mesh=runtime.mesh))

    def fresh_error(policy: Policy, own_states: bool) -> float:
        nonlocal steps
        steps += _fresh_steps(env)
        return error(_fresh_error, teacher, env, following, policy, key, np.int32(own_states))

    def larger_error(hidden: tuple[int, ...]) -> float:
        nonlocal steps
        brief = _brief(following, hidden)
        recipe = jax.tree_util.Partial(supervised_distillation, teacher, env, brief)
        larger, taken = trained_aside(runtime, recipe, brief, "diagnosing", job.seed, progress)
        steps += taken
        return fresh_error(larger, own_states=False)

    student = result.policy
    fresh = _Errors(*(fresh_error(student, own_states) for own_states in (False, True)))
    seen = error(_stored_error, student, result.state.store, key)
    enough = env.observation_space, *{each.seen_space for each in teachers if len(teachers) == 1}
    sees_less = student.seen_space not in enough or not student.sensors.perfect
    lacks_inputs = sees_less or any(each.has_memory for each in teachers)
    found = _cause(student, config, fresh, seen, lacks_inputs, larger_error)
    if len(teachers) > 1:
        disputed = error(_disagreement, tuple(teachers), env, following, key)
        steps += _fresh_steps(env)
        if disputed > fresh.teachers_states:  # Their mean would err by a quarter of it or more.
            evidence = (
                f"its error is {fresh[0]:.2g}, and in the same states one teacher's actions "
                f"differ from another's by {disputed:.2g}"
            )
            found = Diagnosis("teachers disagree", evidence, "one of them alone")
    plan, times = result.plan._replace(sequential_steps=steps), runtime.compiler.clock().times
    return dataclasses.replace(result, diagnosis=found, plan=plan, **times)


def _cause(
    student: Policy,
    config: SupervisedConfig,
    fresh: _Errors,
    seen: float,
    lacks_inputs: bool,
    larger_error: Callable[[tuple[int, ...]], float],
) -> Diagnosis:
    """`seen` is its error on the states that it was trained on."""
    drives = config.actor in ("student", "dagger")
    unseen = fresh.own_states if drives else fresh.teachers_states
    if min(unseen, fresh.teachers_states) > _CLEARLY * seen:
        evidence = (
            f"its error is {seen:.2g} on states that it learned, and {unseen:.2g} on new ones"
        )
        return Diagnosis(
            "too little data", evidence, f"a higher {option('max_samples')} or capacity"
        )
    if not drives and fresh.own_states > _CLEARLY * unseen:
        evidence = f"its error is {unseen:.2g} on the teacher's states, {fresh[1]:.2g} on its own"
        return Diagnosis(
            "drift", evidence, f"{option('method', 'supervised')}, in which the student acts"
        )

    width = int(np.clip(2 * max(config.hidden, default=0), *_LARGER_WIDTHS))
    hidden = (width,) * max(len(config.hidden), 2)
    other, shape = larger_error(hidden), "x".join(map(str, hidden))
    evidence = f"its error is {fresh[0]:.2g}, and that of a {shape} student is {other:.2g}"
    if fresh.teachers_states > _CLEARLY * other:
        return Diagnosis("too small", evidence, "wider or deeper hidden layers")
    if lacks_inputs:
        fix = f"{option('memory', 'gru')} or {option('history', 4)}"
        fix = f"a wider {option('student_obs')}" if student.has_memory else fix
        return Diagnosis("inputs", f"{evidence}, as if they cannot determine the action", fix)
    fix = f"{option('patience', None)} and a higher {option('max_samples')}"
    return Diagnosis("unclear", evidence, fix)


def _brief(config: SupervisedConfig, hidden: tuple[int, ...]) -> SupervisedConfig:
    samples, usual = _LARGER_ROUNDS * config.samples_per_round, SupervisedConfig()
    return dataclasses.replace(
        config,
        hidden=hidden,
        network=None,
        learning_rate=usual.learning_rate,
        updates_per_round=usual.updates_per_round,
        first_stage_rounds=_LARGER_ROUNDS,
        max_samples=samples,
        capacity=samples,
    )


def _fresh_steps(env: Env) -> int:
    episodes = -(-SupervisedConfig().num_envs // env.width) if env.width else 1
    return episodes * min(max(env.max_episode_steps, 64), _MOST_STEPS)


def _error(space: ActionSpace, own: Array, label: Array, valid: Array) -> Array:
    """The mean squared error in units of half the action range, or the share of wrong choices."""
    gaps = jnp.asarray(own != label, jnp.float32)
    if isinstance(space, Box):
        gaps = jnp.square(space.to_unit(space.flatten(own)) - space.to_unit(space.flatten(label)))
    by_row = gaps.reshape(len(gaps), -1).mean(-1)
    return by_row.mean(where=valid & jnp.isfinite(by_row))


@jax.jit
def _fresh_error(
    teacher: Teacher,
    env: Env,
    config: SupervisedConfig,
    student: Policy,
    key: Array,
    students_turn: Array,
) -> Array:
    space, count = student.action_space, config.num_envs
    actor = collecting_actor(teacher, student, config, students_turn, no_dart_noise(space))
    played = _fresh_play(key, actor, env, count)
    lesson = played.extras
    valid = lesson.asked & ~played.step.faulty
    return _error(space, *rows((lesson.students_action, lesson.label.action, valid)))


@jax.jit
def _disagreement(
    teachers: tuple[Policy, ...], env: Env, config: SupervisedConfig, key: Array
) -> Array:
    """The largest error of any teacher, as if it were a student of the first, where they all go."""
    count, space = config.num_envs, teachers[0].action_space

    def act(key: Array, sensed: Sensed, memories: Any) -> tuple[Array, Any, Any]:
        pairs = zip(teachers, memories, strict=True)
        answers = (each.step(sensed.true_obs, own) for each, own in pairs)
        actions, later = zip(*answers, strict=True)
        stacked, places = jnp.stack(actions), jnp.arange(count)
        if count < len(teachers):  # Too few simulators, so they take turns.
            return jax.random.choice(key, stacked), later, actions
        return stacked[places % len(teachers), places], later, actions

    actor = Actor(act, tuple(each.initial_memory((count,)) for each in teachers))
    played = _fresh_play(key, actor, env, count)
    (first, *others), valid = rows((played.extras, ~played.step.faulty))
    return jnp.max(jnp.array([_error(space, other, first, valid) for other in others]))


def _fresh_play(key: Array, actor: Actor, env: Env, count: int) -> Trajectory:
    state = RolloutState.before_start(env, jax.random.split(key, count), actor.initial_memory)
    state, played = unroll(key, actor, env, state, _fresh_steps(env), privileged=True)
    env.release(state.env)
    return played


@jax.jit
def _stored_error(student: Policy, store: Store, key: Array) -> Array:
    row = store.take(store.draw_indices(key, (_STORED_ROWS,)))
    own = student.forward(row.obs, row.memory)[0].action
    return _error(student.action_space, own, row.label.action, jnp.ones(_STORED_ROWS, bool))
