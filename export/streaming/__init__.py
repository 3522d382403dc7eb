"""Turning the graph of a whole signal into the graph of its next piece.

`analysis/time_flow.py` has found each tensor's rate and delay. Then:

1. `rewriting.py` makes the graph run on whole frames, by one rule in `layers.py` or
   `recurrences.py` for each kind of op along time. Whatever else looks back is left as zero padding
   at the start, so that the usual passes can fuse it.
2. After those passes, `passes/state_exposure.py` turns that padding into state.
3. `buffering.py` gathers pieces of any length into frames, if the model needs that.
"""
