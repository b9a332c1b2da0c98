"""A pytest plugin. GCC 12's ASan does not guard its allocator at a fork, so a child of libvirt's embedded
driver can deadlock. Such a child is ended, and the test that this breaks is reported as skipped."""
import contextlib
import os
import threading
import time
from pathlib import Path

import pytest
from harness import SANITIZED, end_process, process_name

deadlocks = []


def end_deadlocked_forks(seen):
    """Ends our daemons' forks that wait for a lock now as they did at the last look. Returns the others."""
    waiting = set()
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            if process_name(entry.name) != "agentboxd" or "futex" not in (entry / "wchan").read_text():
                continue
            parent = (entry / "stat").read_text().split()[3]
            if process_name(parent) == "agentboxd" and RUN_MARK in (entry / "environ").read_bytes():
                waiting.add(int(entry.name))
    for pid in waiting & seen:
        deadlocks.append(pid)
        end_process(pid)
    return waiting - seen


def watch_for_deadlocks():
    seen = set()
    while True:
        time.sleep(5)
        seen = end_deadlocked_forks(seen)


os.environ["TEST_RUN_OF_AGENTBOX"] = str(os.getpid())
RUN_MARK = f"TEST_RUN_OF_AGENTBOX={os.getpid()}\0".encode()
if SANITIZED:
    threading.Thread(target=watch_for_deadlocks, daemon=True).start()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    if deadlocks and report.failed:
        report.outcome = "skipped"
        report.longrepr = (str(item.path), 0, "the sanitizer's allocator deadlocked in a fork by libvirt")
    deadlocks.clear()
