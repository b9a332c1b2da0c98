"""The MCP server and the Deep Agents backend, against the command line and against the shell."""

import json

from agentkit import PACKAGE, Mcp, node_problem
from bench.runner import Bench
from bench.turns import in_turns
from harness import Box

# 10,000 files of 60 lines; one file in a hundred holds the word that is looked for.
MAKE_TREE = """mkdir /tmp/tree && cd /tmp/tree && mkdir $(seq 0 99) && awk 'BEGIN {
    for (line = 0; line < 60; line++)
        text = text "    total = compute(value_" line ", other); /* a remark */\\n"
    for (n = 0; n < 10000; n++) {
        path = int(n / 100) "/" n ".c"
        printf "%s%s", text, (n % 100 ? "" : "int needle_" n " = 1;\\n") > path
        close(path)
    }
}' && sync -f ."""


def commands_and_files(bench: Bench, box: Box, runs: int) -> None:
    command = bench.command(box, box.argv("exec", "-c", "true"))
    with Mcp(box) as mcp:
        assert mcp.call("exec", command="true").endswith("[exit status 0]")
        ours, cli = in_turns(bench, runs, lambda: mcp.call("exec", command="true"), command)
    bench.within(f"MCP exec, {box.backend}", ours, "exec -c", cli, factor=1.2)
    if problem := node_problem():
        bench.skip(f"Deep Agents, {box.backend}", problem)
        return
    script = PACKAGE / "bench/measure.js"
    times = json.loads(box.host.command("node", script, box.path, runs // 3 if bench.quick else runs).stdout)
    bench.within(f"Deep Agents exec, {box.backend}", times["exec"], "exec -c", cli, factor=1.2)
    for action in ("read", "write"):
        measure = f"Deep Agents {action} of 4 KiB, {box.backend}"
        bench.faster(measure, times[action], "BaseSandbox", times[f"shell {action}"], by=5)


def search(bench: Bench, box: Box, runs: int) -> None:
    box.sh(MAKE_TREE)
    for kind, pattern, flag in [("text", "needle", "-F"), ("a regex", "int [a-z]+_[0-9]+ =", "-E")]:

        def ours() -> None:
            assert (
                len(box.rpc("fs.grep", pattern=pattern, path="/tmp/tree", regex=flag == "-E")["matches"])
                == 100
            )

        def theirs() -> None:
            assert (
                box.rpc("exec", argv=["grep", "-rn", flag, pattern, "/tmp/tree"])["stdout"].count("\n") == 100
            )

        measure = f"grep for {kind} in 10,000 files, {box.backend}"
        times = in_turns(bench, runs, ours, theirs)
        bench.faster(measure, times[0], "grep -r", times[1], by=1)


def run(bench: Bench) -> None:
    for backend, runs in [("bwrap", 300), ("vm", 60)]:
        box = bench.host.project(backend).up()
        commands_and_files(bench, box, runs)
        search(bench, box, runs // 20)
        box.destroy()
