"""Reading the vLLM flags that the operator gives after `--`."""

from collections.abc import Sequence

from warmroute.errors import SetupError

_SHORT_NAMES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-asc": "--api-server-count",
    "-pcp": "--prefill-context-parallel-size",
    "-n": "--nnodes",
    "-dpa": "--data-parallel-address",
    "-sc": "--speculative-config",
    "-ac": "--attention-config",
}
_MULTIPLIERS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


class VllmFlags:
    """Understands vLLM's spellings: `--a-b V`, `--a_b=V`, `--no-a-b`, `--a-b.key V` and `-tp V`."""

    def __init__(self, arguments: Sequence[str] = ()) -> None:
        self.arguments = list(arguments)
        self._values: dict[str, list[str]] = {}
        self._typed: dict[str, list[str]] = {}
        values: list[str] | None = None
        for argument in arguments:
            if argument.startswith("-") and not argument[1:2].isdigit():
                name, equals, value = argument.partition("=")
                name = name.partition(".")[0].replace("_", "-")
                name = _SHORT_NAMES.get(name, name)
                values = self._values[name] = [value] if equals else []
            elif values is None:
                raise SetupError(f"unexpected argument {argument!r}; the model goes in --model")
            else:
                values.append(argument)
            self._typed.setdefault(name, []).append(argument)

    @property
    def names(self) -> list[str]:
        return list(self._values)

    def decides(self, name: str) -> bool:
        """Whether the flag is given, or its negation."""
        return name in self._values or f"--no-{name[2:]}" in self._values

    def values(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def text(self, name: str) -> str | None:
        return next(iter(self.values(name)), None)

    def as_typed(self, name: str) -> str:
        """All uses of a flag with their values, for one that takes JSON, whole or key by key."""
        return " ".join(self._typed.get(name, []))

    def number(self, name: str, default: int) -> int:
        """A whole number, which may end in one of vLLM's multipliers, as in 32k."""
        if name not in self._values:
            return default
        text = self.text(name) or ""
        try:
            return int(float(text[:-1]) * _MULTIPLIERS[text[-1]]) if text[-1:] in _MULTIPLIERS else int(text)
        except (ValueError, OverflowError):
            raise SetupError(f"{name} needs a number, not {text!r}") from None

    @property
    def ranks(self) -> int:
        return self.number("--data-parallel-size", 1)

    @property
    def local_ranks(self) -> int:
        return self.number("--data-parallel-size-local", self.ranks)

    @property
    def gpu_count(self) -> int:
        """How many GPUs of this machine one worker takes."""
        count = self.local_ranks
        for kind in ("tensor", "pipeline", "prefill-context"):
            count *= self.number(f"--{kind}-parallel-size", 1)
        return count

    @property
    def stop_timeout_s(self) -> int:
        """How long to wait for vLLM to stop, which it never does by itself while a stream is open."""
        return self.number("--shutdown-timeout", 0) + 10
