import inspect
import re
import shlex

import click
import pytest
from click.testing import CliRunner

from warmroute_workers.__main__ import main


def walk(command, path=()):
    yield path, command
    context = click.Context(command)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from walk(command.get_command(context, name), (*path, name))


COMMANDS = dict(walk(main))


def help_of(*path):
    return CliRunner().invoke(main, [*path, "--help"], catch_exceptions=False).output


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_each_command_has_an_example_that_parses(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "keys.csv").touch()
    examples = [shlex.split(each) for each in re.findall(r"^  warmroute (.*)", help_of(*path), re.M)]
    assert examples and all(tuple(words[: len(path)]) == path for words in examples)
    for words in examples:
        named = max((each for each in COMMANDS if tuple(words[: len(each)]) == each), key=len)
        if "--help" not in words:
            COMMANDS[named].make_context("warmroute", words[len(named) :]).close()


@pytest.mark.parametrize("path", [path for path in COMMANDS if path], ids=" ".join)
def test_each_summary_is_whole_and_each_option_is_in_a_small_group(path):
    summary = inspect.cleandoc(COMMANDS[path].help).partition("\n\n")[0]
    assert "".join(f"{path[-1]} {summary}".split()) in "".join(help_of(*path[:-1]).split())
    text = help_of(*path).replace("[no-]", "")
    assert all(each.opts[0] in text for each in COMMANDS[path].params if isinstance(each, click.Option))
    assert max(len(re.findall(r"^  -", group, re.M)) for group in text.split("\n\n")) <= 15
