"""Opening a model's prediction head, and making the speculator for its device."""

import logging

from ssmrt.runtime.engine.cache.capacity import Capacity
from ssmrt.runtime.engine.cache.rows import footprint_of
from ssmrt.runtime.engine.placement import make_runner, stored_layout
from ssmrt.runtime.engine.speculation.head import PredictionHead
from ssmrt.runtime.engine.speculation.speculator import Speculator
from ssmrt.runtime.engine.speculation.step_costs import StepCosts
from ssmrt.runtime.errors import DeviceError, ModelError
from ssmrt.runtime.format.locating import follow_links
from ssmrt.runtime.format.model_file import ModelFile, read_model_file
from ssmrt.runtime.format.prediction_head import HEAD_FILE, VERSION
from ssmrt.runtime.ort.loaded_model import LoadedModel

# About how many tokens' arithmetic takes as long as reading the weights once.
_FREE_TOKENS_ON_CPU, _FREE_TOKENS_ON_GPU = 12, 64

_log = logging.getLogger("ssmrt.runtime")


def open_head(model: LoadedModel) -> LoadedModel | None:
    """The compiled head, on the model's device. No reply depends on it, so a fault only warns."""
    if model.file.head is None:
        return None
    try:
        head = LoadedModel(_read_head_file(model.file), model.device, model.threads)
        if head.native is None:
            raise DeviceError("it cannot be compiled")
    except (DeviceError, ModelError) as error:
        _log.warning("the prediction head is not used, because %s", error)
        return None
    return head


def _read_head_file(model: ModelFile) -> ModelFile:
    assert model.head is not None
    if model.head.version > VERSION:
        raise ModelError(
            f"it has version {model.head.version!s:.20} and this ssmrt reads up to {VERSION}; "
            "upgrade ssmrt"
        )
    beside = (link.with_name(HEAD_FILE) for link in follow_links(model.path))
    if (path := next((path for path in beside if path.is_file()), None)) is None:
        raise ModelError(f"{HEAD_FILE} is missing; keep it with {model.path}")
    file = read_model_file(path)
    if file.language is None or file.language.fingerprint != model.head.fingerprint:
        raise ModelError(f"{path} is not from the same export as the model; export it again")
    return file


def head_page_bytes(head: LoadedModel | None) -> int:
    """What the head adds to each page of the model's KV cache."""
    return 0 if head is None else footprint_of(stored_layout(head)).page_bytes


def make_speculator(
    model: LoadedModel, head: LoadedModel | None, capacity: Capacity, most: int, step_tokens: int
) -> Speculator:
    free_tokens = _FREE_TOKENS_ON_GPU if model.placement.on_cuda else _FREE_TOKENS_ON_CPU
    drafter = None
    if head is not None:
        layout = stored_layout(head)
        own = Capacity(footprint_of(layout), capacity.slots, capacity.pages)
        drafter = PredictionHead(make_runner(head, layout, own), free_tokens, step_tokens)
    return Speculator(most, StepCosts(free_tokens), drafter)
