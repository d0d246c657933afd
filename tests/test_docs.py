"""The README's program and the tutorial run as they are printed, and every link leads somewhere."""

import re
import runpy
import shlex
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import shardkeep
from harness.torchrun import REPOSITORY, Agent
from shardkeep import cli
from tests.support.same import assert_same

README = REPOSITORY / "README.md"
TUTORIAL = REPOSITORY / "docs/tutorial.md"
PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")])
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# Losses and sizes, ages, a job's id, and whether the tutorial's kill came before the commit.
VARYING = re.compile(r"\d+\.\d+|\b\d+s\b|[0-9a-f]{22}|(?<=resumed step )[23]0(?=, which 2)")


def blocks(page, language):
    return [text for kind, text in FENCED.findall(page.read_text()) if kind == language]


def write_programs(page):
    """Save each Python block whose first line names a file, as its reader is told to."""
    for text in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", text):
            Path(named[1]).write_text(text)


@pytest.fixture
def shell(tmp_path, monkeypatch, capfd):
    """Runs a command line in an empty folder, and gives its status and all that it printed.

    `shardkeep` and `python` run in this process, which saves importing torch for each.
    """
    monkeypatch.chdir(tmp_path)

    def status_of(line):
        program, *arguments = words = shlex.split(line, comments=True)
        if program == "torchrun":
            with Agent(*arguments, env={"PET_LOCAL_ADDR": "127.0.0.1"}) as agent:
                status = agent.wait()
                print(agent.output)
            return status
        if program == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
            return 0
        if program == "shardkeep":
            monkeypatch.setattr(sys, "argv", words)
            handler = signal.getsignal(signal.SIGTERM)
            with warnings.catch_warnings(), pytest.raises(SystemExit) as stop:
                cli.main()
            signal.signal(signal.SIGTERM, handler)
            return stop.value.code
        return subprocess.run(["bash", "-c", line]).returncode

    return lambda line: (status_of(line), "".join(capfd.readouterr()))


def steady(line):
    return " ".join(VARYING.sub("#", line).split())


def is_printed(shown, output):
    """Whether the output has the shown lines, in order. `...` in a line stands for any text."""
    lines = map(steady, output.splitlines())
    patterns = [".*".join(map(re.escape, re.split(r" ?\.\.\. ?", steady(it)))) for it in shown]
    return all(any(re.fullmatch(it, line) for line in lines) for it in patterns if it != ".*")


def test_the_readmes_program_goes_on_bit_for_bit_and_its_commands_work(shell):
    write_programs(README)
    torch.manual_seed(0)
    steady_run = runpy.run_path("train.py", {"print": lambda text: None})
    Path("runs").rename("steady")

    def stop_halfway(text):
        if text.startswith("step 500:"):
            raise KeyboardInterrupt

    torch.manual_seed(0)
    with pytest.raises(KeyboardInterrupt):
        runpy.run_path("train.py", {"print": stop_halfway})
    torch.manual_seed(1)
    _, output = shell("python train.py")
    assert re.findall(r"step (\d+):", output) == ["600", "700", "800", "900", "1000"]

    lines = [line for text in blocks(README, "sh") for line in text.splitlines()]
    for line in lines:
        if line.startswith("make "):
            dry_run = ["make", "--dry-run", "--directory", REPOSITORY, line.split()[1]]
            subprocess.run(dry_run, check=True)
        else:
            status, output = shell(line)
            # The doctor may find a busy machine slow.
            assert status in ((0, 1) if "doctor" in line else (0,)), f"{line}\n{output}"
    assert_same(dict(torch.load("model.pt")), dict(steady_run["model"].state_dict()))


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(shell):
    write_programs(TUTORIAL)
    for session in blocks(TUTORIAL, "console"):
        for entry in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]:
            line, *shown = entry.splitlines()
            status, output = shell(line)
            assert bool(status) == line.endswith("# fails"), f"{line}\n{output}"
            assert is_printed(shown, output), f"{entry}\nbut it printed\n{output}"

    last = shardkeep.checkpoints("runs/crashed")[-1]
    assert (last.step, last.world_size) == (50, 3)
    assert float(output.split()[-1]) == pytest.approx(4, abs=0.5)


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor, which may be empty, of each link that stays in the repository."""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_every_page_can_be_reached_from_the_readme():
    reached = [README]
    for page in reached:
        reached += {target for target, _ in links(page) if target in PAGES} - set(reached)
    assert sorted(reached) == PAGES
