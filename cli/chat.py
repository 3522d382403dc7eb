"""`ssmrt chat`."""

from typing import Annotated

import typer

from ssmrt.cli.options import (
    AnyModel,
    Device,
    DraftTokens,
    Dtype,
    MinP,
    Quantize,
    RepetitionPenalty,
    Seed,
    Temperature,
    Threads,
    TopK,
    TopP,
)

_REPLY_TOKENS = 4096


def command(
    model: AnyModel,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(help=f"The longest reply. Default: {_REPLY_TOKENS}, or the model's if lower."),
    ] = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: RepetitionPenalty = None,
    seed: Seed = None,
    draft_tokens: DraftTokens = None,
    device: Device = "auto",
    threads: Threads = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
) -> None:
    """Chat with a model in the terminal.

    Each line is a message. Ctrl-C stops a reply, /clear starts again, and /exit or Ctrl-D leaves.
    Sampling options that are left out take the model's own defaults.
    """
    from ssmrt.cli.conversation import converse
    from ssmrt.cli.replies import open_generator
    from ssmrt.runtime import InputError, Limits, Sampling
    from ssmrt.runtime.backends import is_url
    from ssmrt.runtime.types.sampling import DefaultMaxTokens

    # A server would put its own, lower, default in the place of a DefaultMaxTokens.
    default_tokens = _REPLY_TOKENS if is_url(model) else DefaultMaxTokens(_REPLY_TOKENS)
    sampling = Sampling(
        max_tokens=default_tokens if max_tokens is None else max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
    )
    limits = Limits(max_sequences=1, draft_tokens=draft_tokens)
    with open_generator(model, device, threads, dtype, quantize, limits) as generator:
        if not is_url(model) and generator.metadata.chat_template is None:
            raise InputError(
                f"{model} has no chat template; use a chat model, or continue a text with "
                "'ssmrt generate'"
            )
        converse(generator, sampling, system)
