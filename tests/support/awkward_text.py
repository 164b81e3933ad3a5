"""Seeded random text that is dense in the places where tokenizers and their cuts go wrong."""

_ATOMS = (
    *("the", "Router", "HTTP", "parseJSON", "a", "I", "x", "s", "ll", "việc", "Привет", "мир", "naïve", "ǅ"),
    *("0", "7", "42", "123", "12345", "3.14", "½", "٣", "你好", "世界", "かな", "カナー", "한국어", "नमस्ते"),
    *(" ", " ", " ", " ", "  ", "    ", "\n", "\n", "\n\n", "\r\n", "\t", " \n", "\xa0", "\u3000", "\x1c"),
    *(",", ".", '"', "/", "，", "。", "、", "'", "'s", "'LL", "’", "(", "{", "_", "-", "==", "<", "|", ">"),
    *("\u0301", "\u0323", "\u0338", "\u212a", "\u1161", "\u1112", "▁", "🙂", "\u200d", "\ufeff", "\x00"),
)


def awkward_text(rng, extra_atoms=(), most_atoms=60):
    """About one atom in eight is one of `extra_atoms`, or a broken piece of one."""
    parts = []
    for _ in range(rng.randint(0, most_atoms)):
        if extra_atoms and rng.random() < 0.125:
            atom = rng.choice(extra_atoms)
            parts.append(atom if rng.random() < 0.8 else atom[: rng.randint(1, len(atom))])
        else:
            parts.append(rng.choice(_ATOMS))
    return "".join(parts)
