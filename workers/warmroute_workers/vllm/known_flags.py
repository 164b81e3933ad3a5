"""Which flags a `vllm` command knows. It refuses to start with any other, and they vary by version."""

import re
import subprocess
from pathlib import Path

_PRINT_PACKAGE = "import importlib.util as u; print(*u.find_spec('vllm').submodule_search_locations)"
# One flag from each kind of file that is searched. If either is missing, vLLM has moved its flags elsewhere.
_IN_EVERY_VERSION = {"--enable-prefix-caching", "--enable-prompt-tokens-details"}
_TIMEOUT_S = 300


def known_flags(command: Path) -> set[str]:
    """The flags that the command takes, or none if it will not tell.

    Its --help imports all of vLLM, which takes 10 s or more. So its source is read, where that can be found.
    """
    flags = _in_source(command)
    return flags if flags >= _IN_EVERY_VERSION else _in_help(command)


def _in_source(command: Path) -> set[str]:
    """The script that pip writes names its Python on the first line, and that Python finds the source."""
    with command.open("rb") as script:
        python = re.fullmatch(r"#!(/\S*python[\d.]*)\n", script.readline(1024).decode(errors="replace"))
    # -P keeps the current folder off the search path, as it is for the script.
    package = _output_of(python[1], "-P", "-c", _PRINT_PACKAGE).strip() if python else ""
    if not package:
        return set()
    files = [*Path(package).glob("engine/arg_utils.py"), *Path(package).glob("entrypoints/**/cli_args.py")]
    # vLLM makes a flag of each field of the data classes in these files.
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    fields = re.findall(r"^    (\w+): .* = ", source, re.MULTILINE)
    return {"--" + field.replace("_", "-") for field in fields}


def _in_help(command: Path) -> set[str]:
    return set(re.findall(r"^  (--[\w-]+)", _output_of(str(command), "serve", "--help=all"), re.MULTILINE))


def _output_of(*command: str) -> str:
    try:
        return subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True, timeout=_TIMEOUT_S
        )
    except (OSError, subprocess.SubprocessError):
        return ""
