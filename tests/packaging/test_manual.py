"""The manual page and the completions, held against --help and run in the real shells."""
import os
import re
import shlex
import shutil
import subprocess

import pytest
from harness import BUILD, REPOSITORY


def output(*argv, **options):
    return subprocess.run(argv, check=True, capture_output=True, text=True, timeout=60, **options).stdout


def agentbox(*arguments):
    return output(BUILD / "agentbox", *arguments)


def need(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


def flat(text):
    return " ".join(text.replace("`", "").split())


@pytest.fixture(scope="module")
def helps():
    """The --help of each command that the overview lists."""
    listing = agentbox("--help").split("Commands:\n")[1].split("\n\n")[0]
    names = [re.split(r"\s{2,}", line.strip())[0] for line in listing.splitlines()]
    assert {"up", "exec", "daemon stop"} <= set(names)
    return {name: agentbox(*name.split(), "--help") for name in names}


def test_the_manual_page_says_all_that_help_says(helps):
    need("mandoc")
    page = output("mandoc", "-T", "utf8", "-O", "width=1000", BUILD / "packaging/agentbox.1")
    page = re.sub(".\b", "", page).replace("\N{NO-BREAK SPACE}", " ")
    common, commands = page.split("\nOPTIONS OF EVERY COMMAND\n")[1].split("\nCOMMANDS\n")
    parts = re.split(r"^   (\S.*)\n", commands.split("\nEXIT STATUS\n")[0], flags=re.M)
    sections = dict(zip(parts[1::2], parts[2::2]))
    assert sections.keys() == helps.keys()
    for name, text in helps.items():
        for line in text.splitlines():
            if line not in ("Options:", "Example:"):
                assert flat(line.removeprefix("Usage: ")) in flat(sections[name] + common), name


def test_the_manual_pages_are_valid():
    need("mandoc")
    pages = [BUILD / "packaging/agentbox.1", REPOSITORY / "packaging/agentboxd.1"]
    lint = subprocess.run(["mandoc", "-T", "lint", "-W", "warning", *pages], capture_output=True, text=True)
    # A date would make each build differ.
    assert [line for line in (lint.stdout + lint.stderr).splitlines() if "missing date" not in line] == []


def test_markdown_has_each_command_and_whole_tables(helps):
    text = agentbox("manual", "--markdown")
    assert re.findall(r"^### (.*)", text, re.M) == list(helps)
    for row in re.findall(r"^\|.*", text, re.M):
        assert len(re.findall(r"(?<!\\)\|", row)) == 3, row


def test_every_command_and_option_is_offered(helps):
    def offered(*words):
        answer = agentbox("completions", "bash", "--", *words)
        return {line.split("\t")[0] for line in answer.splitlines()[1:]}

    for name, text in helps.items():
        *before, last = name.split()
        assert last in offered(*before, "")
        options = re.findall(r"^ +(?:-\w, )?(--[\w-]+)", text.split("\nOptions:\n")[1], re.M)
        assert offered(*name.split(), "--") == set(options)


BASH = """source "$1/agentbox"; COMP_LINE=$2; read -ra COMP_WORDS <<<"$2"
[[ $2 != *' ' ]] || COMP_WORDS+=(''); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
_agentbox; printf '%s\\n' "${COMPREPLY[@]}"
"""
# zsh completes only in its line editor, so a second zsh is typed at, and notes what it is offered.
ZSH = r"""zmodload zsh/zpty; zpty inner zsh -fi
zpty -w inner "fpath=(${(q)1} \$fpath); autoload compinit; compinit -uD; bindkey -e"
zpty -w inner 'compadd() { local -a found; builtin compadd -O found "$@"; print -rl -- $found >>offered;' \
    'builtin compadd "$@" }'
zpty -w inner "$2"$'\t\C-a\C-k''exit'
while zpty -r inner line; do :; done; cat offered
"""
LINES = {
    "agentbox dae": {"daemon"},
    "agentbox -C . --box up service ": {"install", "uninstall"},
    "agentbox exec --time": {"--timeout"},
    "agentbox down --f": {"--force"},
    "agentbox completions ": {"bash", "zsh", "fish"},
    "agentbox exec -- ls --time": set(),
    "agentbox up --box ": set(),
}


def complete(shell, line, folder):
    scripts = BUILD / "packaging"
    fish = f"source {shlex.quote(str(scripts / 'agentbox.fish'))}; complete -C {shlex.quote(line)}"
    argv = {
        "bash": ["-c", BASH, "bash", scripts, line],
        "zsh": ["-fc", ZSH + ":", "zsh", scripts, line],
        "fish": ["--no-config", "-c", fish],
    }[shell]
    (folder / "offered").write_text("")
    env = {"PATH": f"{BUILD}:{os.environ['PATH']}", "HOME": str(folder / "home")}
    text = output(shell, *argv, cwd=folder, env=env)
    return {row.split("\t")[0] for row in text.splitlines() if row}


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion_in_the_shell(shell, tmp_path):
    need(shell)
    assert {line: complete(shell, line, tmp_path) for line in LINES} == LINES
    if shell != "bash":  # there, readline adds the folders
        (tmp_path / "other").mkdir()
        assert {word.rstrip("/") for word in complete(shell, "agentbox -C o", tmp_path)} == {"other"}


def test_an_unknown_shell_is_named():
    result = subprocess.run([BUILD / "agentbox", "completions", "csh"], capture_output=True, text=True)
    assert result.returncode == 2 and '"csh"' in result.stderr and not result.stdout
