"""How many turns of real agents extend the sampled ids? python -m tests.benchmarks.agent_sessions

Runs those of `claude`, `codex` and `mini` (mini-swe-agent) that are on the PATH, each in a session, with an
empty home folder and no telemetry. A simulated worker with Qwen3's vocabulary recites thoughts and calls.
"""

import collections
import os
import shutil
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from tests.support.cluster import Cluster
from tests.support.models import shared_model
from tests.support.rollouts import open_session, traces_of
from warmroute_workers.sim.server.script import Reply, ToolCall

LOOP_TURNS = 20
TASKS = ("Count to twenty with echo.", "Do it again.")
WITH_TOOLS = "<tools>"  # an agent's side requests, such as for a title, have none and get no scripted reply
QUIET = {
    **dict.fromkeys(("DO_NOT_TRACK", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"), "1"),
    **dict.fromkeys(("DISABLE_ERROR_REPORTING", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"), "1"),
    **dict.fromkeys(("LITELLM_LOCAL_MODEL_COST_MAP", "MSWEA_CONFIGURED"), "True"),
    "MSWEA_COST_TRACKING": "ignore_errors",
}


def claude(url, home):
    variables = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "none", "ANTHROPIC_MODEL": "sim"}
    command = ["claude", "--allowedTools=Bash(echo:*)", "-p"]
    return [[*command, TASKS[0]], [*command, "--continue", TASKS[1]]], variables, ("Bash", "command")


def codex(url, home):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        'model = "sim"\nmodel_provider = "router"\nsandbox_mode = "read-only"\n'
        "check_for_update_on_startup = false\nanalytics.enabled = false\nfeedback.enabled = false\n"
        "features.plugins = false\nfeatures.apps = false\n"
        f'model_providers.router = {{name = "router", base_url = "{url}/v1", supports_websockets = true}}\n'
    )
    command = ["codex", "exec", "--skip-git-repo-check"]
    return [[*command, TASKS[0]], [*command, "resume", "--last", TASKS[1]]], {}, ("exec_command", "cmd")


def mini(url, home):
    command = ["mini", "--model=openai/sim", "--yolo", "--exit-immediately", f"--task={TASKS[0]}"]
    return [command], {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "none"}, ("bash", "command")


def script(tool, argument, ends_by_call):
    def calls(*commands):
        return [ToolCall(tool, f'{{"{argument}":  "{each}"}}') for each in commands]

    loop = [
        Reply(
            reasoning=f"Step {turn} is next.",
            text="I go on.\n" * (turn % 3 == 0),
            tool_calls=calls(f"echo {turn}", *[f"echo also {turn}"] * (turn % 4 == 0)),
            when=WITH_TOOLS,
        )
        for turn in range(LOOP_TURNS)
    ]
    last_calls = calls("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT") * ends_by_call
    return [*loop, Reply(reasoning="That is all.", text="Done.", tool_calls=last_calls, when=WITH_TOOLS)]


def run(agent, router, worker):
    session = open_session(router)
    with tempfile.TemporaryDirectory() as home:
        commands, variables, tool = agent(router.url + session, Path(home))
        variables |= QUIET | {"HOME": home, "PATH": os.environ["PATH"]}
        for command in commands:
            worker.script(*script(*tool, ends_by_call=agent is mini))
            done = subprocess.run(
                command, cwd=home, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=300
            )
            assert done.returncode == 0, (done.stdout + done.stderr).decode()[-3000:]
    turns = collections.defaultdict(collections.Counter)
    for before, trace in pairwise(traces_of(router, session, "?delta=true")):
        kind = "in a tool loop" if before["finish_reason"] == "tool_calls" else "after an answer"
        turns[kind]["extended" if trace["parent_trace_id"] else trace["break_reason"] or "no history"] += 1
    print(agent.__name__, {kind: dict(counts) for kind, counts in turns.items()}, flush=True)


def main():
    template = sys.argv[1] if sys.argv[1:] else "qwen3"
    with Cluster(shared_model("qwen3", template), fast_engines=False) as cluster:
        worker = cluster.add_worker(context_tokens=131_072)
        router = cluster.add_router("--alias=*")
        for agent in (claude, codex, mini):
            if shutil.which(agent.__name__):
                run(agent, router, worker)


if __name__ == "__main__":
    main()
