"""Random edits on both sides, with merges, conflicts, pulls and restarts in between.

Every line that is written is unique. It may vanish only when a side deletes or overwrites it, or when
the user forces the other side's version; until then it must be on the host or in the box.
AGENTBOX_SEEDS=N tries more seeds."""
import os
import random

import pytest
from harness import RpcError
from trees import in_box, on_host

NAMES = ["a", "b", "c d", "a/x", "b/x", "b/y/z", "e/x", "e/y"]
STEPS = 120


def lines(tree):
    return {
        line
        for file in tree.values()
        for line in ([file] if isinstance(file, str) else file[1].decode().split())
    }


def below(tree, *paths):
    return {
        name: file for name, file in tree.items() if any(f"{name}/".startswith(f"{path}/") for path in paths)
    }


class Game:
    def __init__(self, box, seed):
        self.box, self.random, self.count = box, random.Random(seed), 0
        self.alive = set()

    def fresh(self):
        self.count += 1
        self.alive.add(f"line{self.count}")
        return f"line{self.count}"

    def script(self, tree):
        """One edit of that tree, as shell text."""
        name, other = self.random.sample(NAMES, 2)
        file = tree.get(name)
        kind = self.random.choice(["insert"] * 6 + ["write", "write", "remove", "move", "chmod", "link"])
        if isinstance(file, tuple) and kind == "insert":
            return f"sed -i '{self.random.randint(1, len(file[1].split()))}a {self.fresh()}' '{name}'"
        if isinstance(file, tuple) and kind == "chmod":
            return f"chmod {self.random.choice([600, 644, 755])} '{name}'"
        moves = kind == "move" and below(tree, name) and name[0] != other[0]
        target = other if moves else name
        blocking = [path for path in tree if target.startswith(f"{path}/")]
        self.alive -= lines(below(tree, target, *blocking))
        clear = (
            "".join(f"rm '{path}'; " for path in blocking)
            + f"rm -rf '{target}'; mkdir -p \"$(dirname '{target}')\"; "
        )
        if moves:
            return clear + f"mv '{name}' '{other}'"
        if kind == "link":
            return clear + f"ln -s {self.fresh()} '{name}'"
        if kind == "remove":
            return clear
        return clear + f"printf '%s\\n' {' '.join(self.fresh() for _ in range(12))} > '{name}'"

    def peek(self):
        """The box's files, by a way that pushes nothing."""
        copy = self.box.path.with_name(f"peek{self.count}-{self.random.random()}")
        self.box.rpc("cp", source="box:.", destination=str(copy))
        return on_host(copy)

    def settle(self):
        for _ in range(10):
            conflicts = self.box.rpc("push")["conflicts"]
            if not conflicts:
                return
            path = self.random.choice(conflicts)
            method = self.random.choice(["pull", "push"])
            self.alive -= lines(below(on_host(self.box.path) if method == "pull" else self.peek(), path))
            self.box.rpc(method, paths=[path], force=True)
        pytest.fail(f"forcing does not settle {conflicts}")

    def edit_in_box(self):
        try:
            self.box.rpc("exec", argv=["true"])
        except RpcError as error:
            assert error.kind == "conflict"
            self.settle()
        for _ in range(self.random.randint(1, 2)):
            assert self.box.rpc("exec", command="set -e; " + self.script(self.peek()))["exitCode"] == 0

    def step(self):
        roll = self.random.random()
        if roll < 0.45:
            self.box.host.command("sh", "-ec", self.script(on_host(self.box.path)), cwd=self.box.path)
        elif roll < 0.83:
            self.edit_in_box()
        elif roll < 0.98:
            self.box.rpc("pull", paths=[] if roll < 0.93 else [self.random.choice(NAMES)])
        else:
            self.box.run("stop")
        assert not self.alive - lines(on_host(self.box.path)) - lines(self.peek())


SEEDS = [("bwrap", seed) for seed in range(int(os.environ.get("AGENTBOX_SEEDS", 5)))]


@pytest.mark.parametrize("backend, seed", [*SEEDS, ("vm", -1)])
def test_random_edits_never_lose_a_byte(project, backend, seed):
    game = Game(project(backend).up(), seed)
    for _ in range(STEPS if backend == "bwrap" else STEPS // 4):
        game.step()
    game.settle()
    assert "problem" not in game.box.rpc("pull")
    assert in_box(game.box) == on_host(game.box.path)
    assert not game.alive - lines(on_host(game.box.path))
    game.box.run("destroy")
