"""The flags of a release's commands."""

import click


def describe_flags():
    from warmroute_workers.__main__ import main

    context = click.Context(main)
    return {
        f"{name} {flag}": sorted(map(str, getattr(parameter.type, "choices", ())))
        for name in main.list_commands(context)
        for parameter in main.get_command(context, name).params
        for flag in (*parameter.opts, *parameter.secondary_opts)
    }
