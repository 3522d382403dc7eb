from array import array

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ssmrt.runtime.engine.cache.prefix_cache import PrefixCache, Snapshot

# Runs of ids that agree in some of their bytes, since keys are ordered as bytes.
runs = st.tuples(st.sampled_from([0, 1, 256, 257]), st.sampled_from([1, 8, 16]))
token_lists = st.lists(runs, min_size=1, max_size=6).map(
    lambda chosen: [token for token, count in chosen for _ in range(count)]
)


def key(tokens):
    return array("i", tokens).tobytes()


def agreement(a, b):
    return max(n for n in range(min(len(a), len(b)) + 1) if a[:n] == b[:n])


def row(size):
    return np.zeros(size, np.uint8)


@given(stored=st.lists(token_lists, max_size=12), query=token_lists, recurrent=st.booleans())
def test_it_finds_the_longest_whole_snapshot_or_run_of_whole_blocks_in_its_scope(
    stored, query, recurrent
):
    cache = PrefixCache(1 << 20)
    cache.add(Snapshot(key(query), row(1) if recurrent else None, (), scope=b"another"))
    for tokens in stored:
        cache.add(Snapshot(key(tokens), row(1) if recurrent else None, ()))
    shared = [(agreement(tokens, query), len(tokens)) for tokens in stored]
    usable = (n if n == length else 0 if recurrent else n // 16 * 16 for n, length in shared)
    expected = max(usable, default=0)
    hit = cache.find(key(query))
    assert (hit.length if hit else 0) == expected
    assert not hit or hit.snapshot.key.startswith(key(query[:expected]))


def test_the_least_recently_used_snapshot_goes_first_and_an_oversized_one_evicts_nothing():
    cache = PrefixCache(250)
    for token in (1, 2):
        cache.add(Snapshot(key([token]), row(100), ()))
    cache.find(key([1, 9]))
    cache.add(Snapshot(key([3]), row(100), ()))
    cache.add(Snapshot(key([4]), row(300), ()))
    assert [token for token in (1, 2, 3, 4) if cache.get(key([token]))] == [1, 3]
    assert cache.nbytes == 208


def test_a_page_is_counted_once_for_as_long_as_any_snapshot_holds_it():
    cache, shared = PrefixCache(330), row(100)
    cache.add(Snapshot(key([1]), None, (shared,)))
    cache.add(Snapshot(key([1, 2]), None, (shared, row(100))))
    assert cache.nbytes == 200 + 12
    cache.add(Snapshot(key([5]), None, (row(120),)))
    assert (len(cache), cache.nbytes) == (1, 124)
