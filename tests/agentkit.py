"""What the tests and benchmarks of the agents' interfaces share."""
import functools
import json
import shutil
import subprocess

from harness import REPOSITORY

PACKAGE = REPOSITORY / "integrations/deepagents-js"


@functools.cache
def node_problem():
    """Builds the TypeScript package. Returns why it cannot be used here, or None."""
    if not shutil.which("node") or not (PACKAGE / "node_modules").is_dir():
        return "this needs Node.js 20 and the npm packages that scripts/setup installs"
    subprocess.run([PACKAGE / "node_modules/.bin/tsc", "--noCheck"], cwd=PACKAGE, check=True)
    return None


def example(make_project, backend):
    """A project that holds examples/failing-test."""
    box = make_project(backend)
    for script in (REPOSITORY / "examples/failing-test").glob("*.sh"):
        shutil.copy(script, box.path)
    return box


class Mcp:
    """`agentbox mcp`, spoken to line by line."""

    def __init__(self, box):
        self.process = box.popen("mcp", stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def send(self, message):
        self.process.stdin.write(
            (message if isinstance(message, bytes) else json.dumps(message).encode()) + b"\n"
        )
        self.process.stdin.flush()

    def request(self, method, /, **params):
        self.send({"jsonrpc": "2.0", "id": "r", "method": method, "params": params})

    def receive(self):
        return json.loads(self.process.stdout.readline().decode())

    def call(self, tool, /, **arguments):
        self.request("tools/call", name=tool, arguments=arguments)
        return self.receive()["result"]["content"][0]["text"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate(timeout=30)
        assert self.process.returncode == 0
