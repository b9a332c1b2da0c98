import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))
pytest.register_assert_rewrite("harness")
from deadlocks import pytest_runtest_makereport  # noqa: E402, F401
from harness import Host  # noqa: E402

BACKENDS = ["vm", "bwrap"]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow") and not os.environ.get("AGENTBOX_TEST_SLOW"):
            item.add_marker(pytest.mark.skip(reason="takes minutes; AGENTBOX_TEST_SLOW=1 runs it"))


@pytest.fixture(scope="session")
def host():
    """One daemon for most tests, so that later VMs start from the first one's template."""
    with Host() as shared:
        yield shared


@pytest.fixture
def own_host():
    """A daemon and a state folder for one test."""
    with Host() as own:
        yield own


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def project(host):
    """Host.project() on the shared host. The projects' boxes are destroyed after the test."""
    made = []

    def make(*arguments, **options):
        made.append(host.project(*arguments, **options))
        return made[-1]

    yield make
    paths = {str(box.path) for box in made}
    for box in host.rpc("list")["boxes"]:
        if box["project"] in paths:
            host.rpc("destroy", project=box["project"], box=box["name"], force=True)


@pytest.fixture(scope="session")
def shared_box(host):
    """Gives the running box of a backend, which tests share and must leave usable."""
    boxes = {}

    def get(backend):
        if backend not in boxes:
            boxes[backend] = host.project(backend, files={"README": "hello\n", "sub/file": ""}, git=True).up()
        return boxes[backend]

    return get


@pytest.fixture
def box(shared_box, backend):
    """A shared running box; the test runs once for each backend."""
    return shared_box(backend)


@pytest.fixture
def vm(shared_box):
    return shared_box("vm")
