"""Other people's templates, vocabularies and traces, which tests read from outside the repository."""

import os
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
SHARED = Path(os.environ.get("WARMROUTE_TEST_DATA", REPOSITORY.parent / "shared"))


def shared_path(relative):
    """The path of a shared file. Without it the test is skipped, or fails in CI."""
    path = SHARED / relative
    if not path.exists():
        missing(f"third-party test data {relative} is absent (WARMROUTE_TEST_DATA names its folder)")
    return path


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)
