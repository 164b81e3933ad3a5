"""The tree's short cuts against its plain ways."""

import random

import pytest

from warmroute.routing.cache.block_tree import BlockTree

LENGTH = 700


def forked_tree():
    """Three prompts with one start, of which some blocks have two copies. A block's handle is its key."""
    tree, start = BlockTree(), list(range(1, 101))
    prompts = [start + list(range(1000 * n, 1000 * n + LENGTH)) for n in (1, 2, 3)]
    tree.store(None, start, start, 0.0)
    for prompt in prompts:
        tree.store(start[-1], prompt[100:], prompt[100:], 0.0)
    tree.store(3009, prompts[2][110:120], prompts[2][110:120], 0.0)
    return tree, prompts


def test_every_block_of_a_long_run_is_found():
    tree, prompts = forked_tree()
    assert all(tree.key_of(handle) == handle for prompt in prompts for handle in prompt)


@pytest.mark.parametrize("seed", range(30))
def test_evicting_many_blocks_at_once_is_evicting_them_one_by_one(seed):
    rng, (together, prompts), (singly, _) = random.Random(seed), forked_tree(), forked_tree()
    left = [prompt.copy() for prompt in prompts]
    for _ in range(12):
        handles = []
        for prompt in rng.sample(left, 2):
            handles += [prompt.pop() for _ in range(min(len(prompt), rng.choice([3, 40, LENGTH])))]
        if rng.random() < 0.3:
            handles.insert(rng.randint(0, len(handles)), rng.choice([9999, *prompts[0]]))
        together.evict(handles)
        for handle in handles:
            singly.evict([handle])
        assert len(together) == len(singly)
        for prompt in prompts:
            assert together.match(prompt, {}) == singly.match(prompt, {})
            assert list(map(together.key_of, prompt)) == list(map(singly.key_of, prompt))
