"""Driving `LanguageModel.step` the way a server does, and comparing logits."""

import torch


def relative_error(ours, theirs):
    ours, theirs = (torch.as_tensor(x).detach().double() for x in (ours, theirs))
    assert ours.shape == theirs.shape
    return float((ours - theirs).norm() / theirs.norm())


def stepped_logits(model, sequences, piece):
    """Each sequence's logits, all advanced together by up to `piece` tokens a step.

    Slots and pages are used back to front, and the pools start as NaN.
    """
    count, specs = len(sequences), model.state_specs()
    pages = max(-(-len(ids) // 64) for ids in sequences)
    table = torch.arange(count * pages, dtype=torch.int32).flip(0).view(count, pages)
    rows = {True: count * pages, False: count + 1}
    pools = {s.name: torch.full((rows[s.paged], *s.shape), torch.nan, dtype=s.dtype) for s in specs}
    logits = [[] for _ in sequences]
    for start in range(0, max(map(len, sequences)), piece):
        active = [i for i in range(count) if len(sequences[i]) > start]
        pieces = [sequences[i][start : start + piece] for i in active]
        lengths = [len(ids) for ids in pieces]
        step, pools = model.step(
            torch.cat(pieces),
            torch.tensor([0, *lengths]).cumsum(0).int(),
            torch.tensor([count - i for i in active], dtype=torch.int32),
            torch.full((len(active),), start, dtype=torch.int32),
            torch.arange(sum(lengths), dtype=torch.int32),
            table[active] if any(spec.paged for spec in specs) else None,
            pools,
        )
        assert list(pools) == [spec.name for spec in specs]
        for i, part in zip(active, step.split(lengths), strict=True):
            logits[i].append(part)
    return [torch.cat(parts) for parts in logits]
