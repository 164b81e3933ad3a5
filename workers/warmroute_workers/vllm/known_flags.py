"""Which flags a `vllm` command knows. It refuses to start with any other, and they vary by version."""

import re
import subprocess
from pathlib import Path

from warmroute.errors import SetupError

_PRINT_PACKAGE = "import importlib.util as u; print(*u.find_spec('vllm').submodule_search_locations)"
_HELP_TIMEOUT_S = 600


def known_flags(command: Path) -> set[str]:
    """Asking for its help imports all of vLLM, which takes 10 s or more. So its source is read first."""
    return _in_source(command) or _in_help(command)


def _in_source(command: Path) -> set[str]:
    """Empty if the command is not the script that pip writes, which names its Python on the first line."""
    with command.open("rb") as script:
        python = re.fullmatch(rb"#!(/\S*python[\d.]*)\n", script.readline(1024))
    if not python:
        return set()
    # -P keeps the current folder off the search path, as it is for the script.
    found = subprocess.run([python[1], "-P", "-c", _PRINT_PACKAGE], capture_output=True, text=True)
    if found.returncode:
        return set()
    package = Path(found.stdout.strip())
    files = [*package.glob("engine/arg_utils.py"), *package.glob("entrypoints/**/cli_args.py")]
    # vLLM makes a flag of each field of the data classes in these files.
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    return {
        "--" + field.replace("_", "-") for field in re.findall(r"^    (\w+): .* = ", source, re.MULTILINE)
    }


def _in_help(command: Path) -> set[str]:
    try:
        asked = subprocess.run(
            [command, "serve", "--help=all"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_HELP_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(f"cannot run {command}: {error}") from None
    if asked.returncode:
        last_line = asked.stderr.strip().rpartition("\n")[2]
        raise SetupError(f"`{command} serve --help=all` failed: {last_line}")
    return set(re.findall(r"^  (--[\w-]+)", asked.stdout, re.MULTILINE))
