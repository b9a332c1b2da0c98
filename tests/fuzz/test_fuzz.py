import subprocess

import pytest

from harness import REPOSITORY

TARGETS = sorted(path.name for path in (REPOSITORY / "tests/fuzz/seeds").iterdir())


@pytest.fixture(scope="module")
def short_run():
    return subprocess.run([REPOSITORY / "scripts/fuzz"], capture_output=True, text=True, errors="replace")


@pytest.mark.parametrize("target", TARGETS)
def test_a_short_run_finds_nothing(short_run, target):
    passed = [line.split(":")[0] for line in short_run.stdout.splitlines() if line.endswith("no fault")]
    assert target in passed, short_run.stderr
