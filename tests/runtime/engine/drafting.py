"""Making the engine's choice of drafts independent of the clock."""

import random

from ssmrt.runtime.engine.speculation.acceptance import Proposal
from ssmrt.runtime.engine.speculation.prompt_lookup import PromptLookup
from ssmrt.runtime.engine.speculation.step_costs import StepCosts


def set_costs(patch, each_draft=0.0):
    """A step takes a second, and each of its drafts this much more."""
    patch.setattr(StepCosts, "seconds", lambda _, sequences, drafts=0: 1 + each_draft * drafts)


def draft_from(patch, texts, token_count, errors=0.2):
    """Drafts go on as one of `texts` does, but some are wrong and some steps have none."""
    dice = random.Random(0)

    def propose(lookup, most):
        known = lookup._tokens.tolist()
        text = next((text for text in texts if text[: len(known)] == known), [])
        right = (text[len(known) :] + [0] * most)[: dice.choice([0, 1, 3, most, most])][:most]
        tokens = [(token + (dice.random() < errors)) % token_count for token in right]
        return Proposal(tokens, [0.9] * len(tokens))

    set_costs(patch)
    patch.setattr(PromptLookup, "propose", propose)
