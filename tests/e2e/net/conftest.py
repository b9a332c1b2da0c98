import pytest

from netlab import Lab, lab_obstacle

CONFIG = """
networking.allow = [ "example.test" "*.wild.test" "*.wild.test:8080" "chat.test:7000" "git.test:22" ];
networking.hostPorts = [ 9000 ];
networking.ports = [ 22 3000 ];
secrets.FROM_ENV = { hosts = [ "api.example.test" ]; env = "LAB_TOKEN"; };
"""


@pytest.fixture(scope="session")
def whole_lab():
    if obstacle := lab_obstacle():
        pytest.skip(obstacle)
    with Lab() as lab:
        yield lab


@pytest.fixture
def lab(whole_lab):
    whole_lab.forget()
    return whole_lab


@pytest.fixture(scope="session")
def lab_boxes(whole_lab, shared_box):
    boxes = {}

    def get(backend):
        if backend not in boxes:
            if backend == "vm":
                shared_box("vm")  # The image cannot be built from inside the lab.
            boxes[backend] = whole_lab.project(backend, CONFIG).up()
        return boxes[backend]

    return get


@pytest.fixture
def box(lab_boxes, backend, lab):
    """A shared box in the lab, with CONFIG; the test runs once for each backend."""
    return lab_boxes(backend)


@pytest.fixture
def vm(lab_boxes, lab):
    return lab_boxes("vm")


@pytest.fixture
def sandbox(lab):
    """Makes sandboxes in the lab. What the daemon decides is the same for a VM, which is slower."""
    made = []

    def make(config="", **options):
        made.append(lab.project("bwrap", config, **options))
        return made[-1]

    yield make
    for box in made:
        box.destroy()
