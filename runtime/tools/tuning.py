"""Choosing kernels by timing them: in full for `ssmrt tune`, and briefly at warm-up."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence

from ssmrt.runtime.engine.placement import default_step_tokens
from ssmrt.runtime.errors import InputError
from ssmrt.runtime.native.kernel_log import Choice, KernelLog, logging_kernels, tuning_switch
from ssmrt.runtime.ort.loaded_model import LoadedModel
from ssmrt.runtime.session import session_over
from ssmrt.runtime.tools.dummy_steps import StepShape, all_steps, common_steps, run_dummy_steps
from ssmrt.runtime.types.tensors import Array

Progress = Callable[[int, int], None]
"""Told how many runs are done, and how many there are."""

_log = logging.getLogger("ssmrt.runtime")


def warm_up(model: LoadedModel, sequences: int, step_tokens: int, seconds: float) -> None:
    """Takes a language model through its commonest steps, until `seconds` have passed."""
    deadline, steps = time.monotonic() + seconds, common_steps(sequences, step_tokens)
    if tuning_switch() or not model.runs_our_kernels:
        list(run_dummy_steps(model, steps[:1]))  # it still starts the device
        return
    with logging_kernels(tune=True) as kernel_log:
        for _ in run_dummy_steps(model, steps):
            if time.monotonic() >= deadline:
                break
    for warning in dropped_kernels(kernel_log):
        _log.warning("%s", warning)
    if kernel_log.cache_error:
        _log.warning("the tuning was not saved: %s", kernel_log.cache_error)


def tune_steps(model: LoadedModel, sequences: int, context: int, progress: Progress) -> KernelLog:
    """Tunes a language model for up to `sequences` together, of up to `context` tokens each."""
    _require_tunable(model)
    assert model.file.language is not None
    context = min(context, model.file.language.context_limit or context)
    attends = any(choice.op == "CachedAttention" for choice in step_choices(model, 1, 2))
    steps = all_steps(sequences, default_step_tokens(model), context if attends else None)
    with logging_kernels(tune=True) as kernel_log:
        for done, _ in enumerate(run_dummy_steps(model, steps), 1):
            progress(done, len(steps))
    return kernel_log


def tune_runs(
    model: LoadedModel, runs: Sequence[Mapping[str, Array]], progress: Progress
) -> KernelLog:
    """Tunes any model for the sizes of these inputs."""
    _require_tunable(model)
    session = session_over(model)
    with logging_kernels(tune=True) as kernel_log:
        for done, inputs in enumerate(runs, 1):
            session.run(inputs)
            progress(done, len(runs))
    return kernel_log


def step_choices(model: LoadedModel, sequences: int, length: int) -> list[Choice]:
    """The kernels that prefill a prompt of `length`, and then decode `sequences`. Tunes nothing."""
    chunk = min(length, default_step_tokens(model))
    steps = [StepShape(1, length, chunk), StepShape(sequences, length + 1, 1)]
    with logging_kernels(tune=False) as kernel_log:
        list(run_dummy_steps(model, steps))
    return kernel_log.choices


def run_choices(model: LoadedModel, inputs: Mapping[str, Array]) -> list[Choice]:
    """The kernels that run on these inputs. Tunes nothing."""
    with logging_kernels(tune=False) as kernel_log:
        session_over(model).run(inputs)
    return kernel_log.choices


def dropped_kernels(kernel_log: KernelLog) -> list[str]:
    """A warning for each kernel that was found wrong."""
    dropped: dict[tuple[str, str], str] = {}
    for choice in kernel_log.choices:
        for candidate in choice.candidates:
            if candidate.wrong:
                dropped.setdefault((choice.op, candidate.name), choice.bucket)
    return [
        f"{op}'s kernel {name} failed or differed from the general kernel, and is not used where "
        f"it did (first at {bucket}); please report this"
        for (op, name), bucket in dropped.items()
    ]


def _require_tunable(model: LoadedModel) -> None:
    if mode := tuning_switch():
        raise InputError(f"SSMRT_TUNING={mode} forbids tuning; unset it")
    if not model.placement.our_kernels:
        raise InputError(f"device '{model.device}' runs none of our kernels; tune on cpu or cuda")
