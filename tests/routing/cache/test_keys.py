from array import array

from hypothesis import given
from hypothesis import strategies as st

from warmroute.routing.cache import keys as keys_module
from warmroute.routing.cache.keys import KeyCache, chain_keys, root_key


def test_model_adapter_and_salt_are_separate_parts_of_the_root():
    parts = [("m", None, None), ("m", "blue", None), ("m", None, "blue"), ("m", "blue", "blue")]
    parts += [("mblue", None, None), ("m", "b", "lue"), ("m", None, "None"), ("m", None, "\ud83e")]
    assert len({root_key(*each) for each in parts}) == len(parts)
    assert root_key("m", None, "") == root_key("m", None, None)


def test_a_key_stands_for_everything_before_its_block():
    first, second = (chain_keys(0, array("I", [start, 2, 3, 4, 5]).tobytes(), 2) for start in (0, 1))
    assert len(first) == 2
    assert first[1] != second[1]


@given(
    st.lists(st.tuples(st.integers(0, 4000), st.integers(0, 4000), st.sampled_from([16, 48, 1056, 2000]))),
    st.sampled_from([0, 2000, 1 << 20]),
)
def test_cached_keys_equal_fresh_ones(prompts, max_bytes):
    cache = KeyCache(max_bytes)
    for length, changed_at, block_tokens in prompts:
        ids = array("I", range(length))
        ids[changed_at : changed_at + 1] = array("I", [2**32 - 1])
        assert cache.prefix(5, ids).keys(block_tokens) == chain_keys(5, ids.tobytes(), block_tokens)


def test_a_turn_hashes_only_its_new_blocks_until_the_cache_has_to_forget(monkeypatch):
    hashed = []

    def counting(parent, tokens, block_tokens):
        hashed.append(len(keys := chain_keys(parent, tokens, block_tokens)))
        return keys

    def blocks_hashed(root, token_count):
        hashed.clear()
        cache.prefix(root, array("I", range(token_count))).keys(16)
        return sum(hashed)

    monkeypatch.setattr(keys_module, "chain_keys", counting)
    cache = KeyCache(max_bytes=30_000)
    assert blocks_hashed(1, 32_768) == 2048
    assert blocks_hashed(1, 32_768 + 512) == 32
    assert blocks_hashed(2, 65_536) == 4096
    assert blocks_hashed(1, 32_768) == 2048


def test_a_head_has_the_keys_that_it_would_have_alone():
    whole = KeyCache().prefix(7, array("I", range(50)))
    for lookahead_tokens in (0, 1, 3):
        whole.keys(4, lookahead_tokens)
        for count in range(53):
            alone = KeyCache().prefix(7, array("I", range(min(count, 50))))
            assert whole.head(count).keys(4, lookahead_tokens) == alone.keys(4, lookahead_tokens)
