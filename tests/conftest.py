import os

from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.fixtures", "tests.support.real", "tests.support.newest_vllm"]

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", VLLM_NO_USAGE_STATS="1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
