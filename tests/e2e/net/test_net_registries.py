import os

import pytest


@pytest.mark.skipif(
    not os.environ.get("AGENTBOX_TEST_REGISTRIES"),
    reason="uses the real registries; set AGENTBOX_TEST_REGISTRIES=1",
)
def test_apt_and_npm_install_in_a_box_made_by_init(project):
    box = project(
        files={"package.json": '{"name": "a", "dependencies": {"is-number": "7.0.0"}}'}, allow=False
    )
    (box.path / ".agentbox/flake.nix").unlink()
    box.run("init", "--guest", "debian")
    assert (
        box.sh("sudo apt-get -qq update && sudo apt-get -qq install hello >&2 && hello") == "Hello, world!\n"
    )
    assert box.sh("npm install --silent && node -p 'require(\"is-number\")(1)'") == "true\n"
    assert {entry["outcome"] for entry in box.json("net", "log")["connections"]} == {"allowed"}
