"""Setting vLLM up to move KV. That it then does is shown in tests/e2e/test_real_moves.py."""

import json
import socket
import sys
from types import SimpleNamespace

import pytest

from tests.workers.vllm.test_launch import prepare
from warmroute.errors import SetupError
from warmroute_workers.vllm import addon, connectors
from warmroute_workers.vllm.connectors import Moves
from warmroute_workers.vllm.flags import VllmFlags

EVERYTHING = {"cpu_tier_gib": 2, "peer_pull": True, "role": "prefill"}
CHANNELS = ("VLLM_P2P_SIDE_CHANNEL", "VLLM_NIXL_SIDE_CHANNEL")


def config_of(prepared):
    return json.loads(prepared.flags.text("--kv-transfer-config"))


def abilities(prepared, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.36.0"))
    for name, value in prepared.environment.items():
        monkeypatch.setenv(name, value)
    vllm_config = SimpleNamespace(
        scheduler_config=SimpleNamespace(max_num_seqs=8, policy="fcfs"),
        kv_transfer_config=SimpleNamespace(**config_of(prepared)),
    )
    return addon._abilities(SimpleNamespace(vllm_config=vllm_config))


def test_a_gpu_worker_runs_only_vllms_own_code_and_recomputes_what_it_cannot_load(tmp_path):
    config = config_of(prepare(tmp_path, moves=EVERYTHING))
    hand_over, tier = config["kv_connector_extra_config"]["connectors"]
    assert config["kv_load_failure_policy"] == "recompute"
    assert (hand_over["kv_connector"], hand_over["kv_role"]) == ("NixlConnector", "kv_producer")
    assert tier["kv_connector_extra_config"] == {
        "spec_name": "TieringOffloadingSpec",
        "cpu_bytes_to_use": 2 * 2**30,
        "self_describing_kv_events": True,
        "secondary_tiers": [{"type": "p2p"}],
    }


@pytest.mark.parametrize(
    ("moves", "expected"),
    [
        ({"cpu_tier_gib": 0.5}, {"role": None, "cpu_tier_bytes": 2**29}),
        ({"role": "decode"}, {"role": "decode", "hand_over_lease_s": 30, "checks_lease": True}),
        (
            EVERYTHING,
            {"role": "prefill", "hand_over_lease_s": 30, "checks_lease": True, "cpu_tier_bytes": 2**31}
            | {"peer_pull": {"host": "127.0.0.1", "port": 7000}},
        ),
    ],
)
def test_the_add_on_reports_what_was_set_up(tmp_path, monkeypatch, moves, expected):
    monkeypatch.setenv("VLLM_P2P_SIDE_CHANNEL_PORT", "7000")
    found = abilities(prepare(tmp_path, moves=moves), monkeypatch)
    assert found == {"max_sequences": 8, "priority_policy": False} | expected


def test_a_role_lays_states_out_as_nixl_needs_them(tmp_path):
    environments = (prepare(tmp_path, moves=moves).environment for moves in ({"role": "decode"}, {}))
    assert [each.get("VLLM_SSM_CONV_STATE_LAYOUT") for each in environments] == ["DS", None]


@pytest.mark.parametrize(
    ("version", "on_cpu", "checks_lease"),
    [("0.35.0", False, True), ("0.32.0", False, False), ("0.32.0+cpu", True, True), ("0.33.0", True, False)],
)
def test_the_add_on_tells_whether_a_late_hand_over_is_discarded(version, on_cpu, checks_lease, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    config = connectors.transfer_config(connectors.Moves(role="decode"), "engine", on_cpu)
    assert addon._connector_abilities(config)["checks_lease"] is checks_lease


def test_side_channels_have_a_port_for_each_rank_and_are_as_open_as_the_worker(tmp_path, monkeypatch):
    local = prepare(tmp_path, "-dp", "4", moves=EVERYTHING).environment
    first, second = (int(local[f"{channel}_PORT"]) for channel in CHANNELS)
    assert abs(first - second) >= 4
    assert [local[f"{channel}_HOST"] for channel in CHANNELS] == ["127.0.0.1"] * 2
    assert local["UCX_NET_DEVICES"] == "lo"
    assert len(list(connectors.notices(Moves(**EVERYTHING), local))) == 1

    monkeypatch.setattr(connectors, "free_run_of_ports", lambda *_: [7000])
    monkeypatch.setattr(socket, "gethostbyname", lambda _: "192.0.2.7")
    shared = prepare(tmp_path, moves=EVERYTHING, host="0.0.0.0").environment
    assert [shared[f"{channel}_HOST"] for channel in CHANNELS] == ["192.0.2.7"] * 2
    assert "UCX_NET_DEVICES" not in shared
    assert "192.0.2.7:7000 can read its KV" in list(connectors.notices(Moves(**EVERYTHING), shared))[-1]

    monkeypatch.setattr(socket, "gethostbyname", lambda _: "127.0.1.1")  # as on a Debian host
    with pytest.raises(SetupError, match="set VLLM_P2P_SIDE_CHANNEL_HOST"):
        prepare(tmp_path, moves=EVERYTHING, host="0.0.0.0")


@pytest.mark.parametrize(
    ("config", "channel_host", "expected"),
    [
        ({"kv_connector": "OffloadingConnector"}, None, ("127.0.0.1", "lo")),
        ({"kv_connector": "NixlConnector"}, None, ("127.0.0.1", "lo")),
        ({"kv_connector": "NixlConnector"}, "192.0.2.7", ("127.0.0.1", None)),
        ({"kv_connector": "MooncakeConnector"}, None, (None, None)),
        (
            {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [{}]}},
            None,
            (None, None),
        ),
        ("not an object", None, (None, None)),
    ],
)
def test_the_operators_connector_stays_on_loopback_unless_it_may_need_more(
    tmp_path, monkeypatch, config, channel_host, expected
):
    if channel_host:
        monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", channel_host)
    environment = prepare(tmp_path, "--kv-transfer-config", json.dumps(config)).environment
    assert (environment.get("VLLM_HOST_IP"), environment.get("UCX_NET_DEVICES")) == expected


def test_what_cannot_work_is_refused():
    with pytest.raises(SetupError, match="cannot go with"):
        connectors.refuse_conflicts(Moves(peer_pull=True), VllmFlags(["--kv_offloading_size=4"]))
    with pytest.raises(SetupError, match="lower --cpu-tier-gib"):
        connectors.check_room(Moves(cpu_tier_gib=2**20), 2)


def test_pulls_bring_a_tier_and_only_a_workers_own_tiers_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(connectors, "_SHARED_MEMORY", tmp_path)
    assert 0 < connectors.with_tier(Moves(peer_pull=True), on_cpu=True).cpu_tier_gib <= 1
    assert connectors.with_tier(Moves(3, peer_pull=True), on_cpu=False).cpu_tier_gib == 3
    for name in ("ours", "ours_dp1", "theirs"):
        (tmp_path / f"vllm_offload_{name}.mmap").touch()
    connectors.remove_tiers("ours")
    assert [path.name for path in tmp_path.iterdir()] == ["vllm_offload_theirs.mmap"]
