import re

from harness import REPOSITORY

SKILL = (REPOSITORY / "integrations/skill/agentbox/SKILL.md").read_text()
MAKEFILE = "test:\n\techo tested | tee result\nserve:\n\techo serving; sleep 600\n"


def test_every_command_of_the_skill_works(own_host):
    box = own_host.project("bwrap", files={"Makefile": MAKEFILE}, allow=False)
    (box.path / ".agentbox/flake.nix").unlink()
    commands = [
        match[1] or match[2]
        for match in re.finditer(r"^(agentbox .*)|`(agentbox [^`]*)`", SKILL.split("\n# agentbox\n")[1], re.M)
    ]
    assert len(commands) > 25
    for command in commands:
        own_host.command("sh", "-c", command, cwd=box.path)
        if command.startswith("agentbox init"):
            # What init writes may need packages from the network.
            box.configure("")
    assert (box.path / "result").read_text() == "tested\n"
    assert "tested" in (box.path / "build.log").read_text()
    assert [(each["name"], each["state"]) for each in own_host.json("list")["boxes"]] == [
        ("default", "stopped")
    ]


def test_the_skill_quotes_real_messages():
    source = "".join(path.read_text() for path in (REPOSITORY / "daemon").rglob("*.c"))
    source = re.sub(r'"\s+"', "", source)
    messages = re.findall(r"^\| `([^`]+)` \|", SKILL, re.M)
    assert messages and [message for message in messages if message not in source] == []


def test_install(host, tmp_path):
    def install(*arguments, **env):
        result = host.json(
            "skill", "install", *arguments, env={"HOME": str(tmp_path), "CLAUDE_CONFIG_DIR": "", **env}
        )
        return [
            entry["path"].removeprefix(f"{tmp_path}/").removesuffix("/skills/agentbox/SKILL.md")
            for entry in result["installed"]
        ]

    (tmp_path / ".config/opencode").mkdir(parents=True)
    assert install() == [".claude", ".agents", ".config/opencode"]
    assert install("--agent", "Cursor") == [".cursor"]
    assert install("--agent", "claude", CLAUDE_CONFIG_DIR=f"{tmp_path}/work") == ["work"]
    installed = tmp_path / ".claude/skills/agentbox/SKILL.md"
    assert installed.read_text() == SKILL == host.run("skill", "show").stdout

    installed.write_text("my own notes")
    install()
    install()
    assert [path.read_text() for path in sorted(installed.parent.iterdir())] == [SKILL, "my own notes"]
    assert "claudecode" in host.run("skill", "install", "--agent", "emacs", check=2).stderr
