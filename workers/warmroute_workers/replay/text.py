"""Words for a turn's tokens, such that prompts share text exactly where they share streams."""

from hashlib import shake_128

from warmroute_workers.replay.workload import Turn

# Each is one token, with its leading space, in the common vocabularies.
_WORDS = """
about after again air also always animal answer area back ball bank bed before best bird black blue boat
body book box bring build call car care carry case cat change child city class close cold color come cost
country cover cut dark day deep dog door draw dry early earth east end eye face fact fall family farm fast
field find fire fish floor food foot form free friend game garden give glass gold good green ground group
hand hard head heart heat help high hill home horse hour house idea island job key king land large learn
leave letter life light line list long map market milk money moon music name night north note number open
paper park people place plan plant rain river road rock room
"""
_WORD_OF_BYTE = [f" {word}" for word in _WORDS.split()[:128]] * 2


def prompt_text(turn: Turn, run: str) -> str:
    """One word a token. Another `run` gives other words, and so finds nothing cached."""
    words: list[str] = []
    for end, stream in turn.pieces:
        draws = shake_128(f"{run}/{stream}".encode()).digest(end)
        words += map(_WORD_OF_BYTE.__getitem__, draws[len(words) :])
    return "".join(words)
