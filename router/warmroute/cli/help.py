"""How --help is laid out: options in groups, whole summaries, and examples as they are typed."""

import inspect

import click

from warmroute.settings import EngineSettings, RenderSettings

# In the order of the page. An option that is not named here stands first, under "Options".
_OPTION_GROUPS = {
    "Model": "model revision served_model_name alias price",
    "Workers": "worker worker_api_key kv_events prefill_worker prefill_split",
    "Engine": " ".join(EngineSettings.__struct_fields__),
    "Listening": "host port tls_cert tls_key events_port processes",
    "Access": "api_key admin_key named_admin_keys viewer_key jwt allow_unauthenticated cors_origin "
    "private_media",
    "Storage": "database redis response_ttl_s response_store_mib session_store_mib session_idle_s",
    "Logs and traces": "log_level log_format otlp_endpoint capture",
    "Routing": "policy fallback fallback_after_s prefill_ahead max_queue_wait_s max_queue_length replicas",
    "Rendering (the same on routers and workers)": " ".join(RenderSettings.__struct_fields__),
    "Traffic": "speed concurrency requests seed max_pause_s shrink",
    "Simulated workers": "context_tokens cache_tokens block_tokens cache_layout cpu_tier_tokens peer_gbps "
    "max_step_tokens long_prefill_token_threshold step_times",
    "Limits and timing": "max_connections max_body_mib max_pending_mib conversation_cache_mib "
    "client_timeout_s keep_alive_interval_s drain_timeout_s stream_interval_ms probe_interval_s "
    "stall_timeout_s",
}
_FEWEST_GROUPED_OPTIONS = 15


class Command(click.Command):
    """Its `epilog` holds examples, one on each line, without the word `warmroute`."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {
            each.name: record for each in self.get_params(ctx) if (record := each.get_help_record(ctx))
        }
        groups = {"Options": records}
        for title, names in _OPTION_GROUPS.items() if len(records) >= _FEWEST_GROUPED_OPTIONS else ():
            groups[title] = {name: records.pop(name) for name in names.split() if name in records}
        for title, rows in groups.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(list(rows.values()), col_max=34)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        examples = (self.epilog or "").splitlines()
        with formatter.section("Example" + "s" * (len(examples) > 1)):
            for example in examples:
                formatter.write(f"  warmroute {example}\n")  # not wrapped, so that it can be copied


class Group(Command, click.Group):
    command_class = Command

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_options(ctx, formatter)
        for title, names in self.sections(ctx).items():
            with formatter.section(title):
                formatter.write_dl([(name, _summary(self.get_command(ctx, name))) for name in names])

    def sections(self, ctx: click.Context) -> dict[str, list[str]]:
        return {"Commands": self.list_commands(ctx)}


def _summary(command: click.Command | None) -> str:
    return inspect.cleandoc((command and command.help) or "").partition("\n\n")[0]
