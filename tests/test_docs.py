"""The README and the manual are true: their programs and commands run, and their links lead on.

A page's ``python`` blocks are whole programs. They run in order in one empty folder, so a later
block may read what an earlier one wrote. A ``bash`` block runs there too if the line before it is
``<!-- tested -->``. A ``text`` block after ``<!-- output -->`` is what the block before it prints.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from typer.main import get_command

from refimpl.bench import results, targets
from refimpl.cli import build_app
from tests.tiers import later

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md"] + [
    page
    for page in sorted((ROOT / "docs").rglob("*.md"))
    if page.relative_to(ROOT).parts[1] not in ("_build", "tutorials")
]
SHELLS = ("bash", "sh", "shell", "console")


def blocks(text):
    """Yield each fenced block as ``(language, code, the line before it)``, nested ones too."""
    lines = ["", *text.splitlines()]
    for token in MarkdownIt().disable("html_block").parse(text):
        if token.type == "fence":
            yield token.info.strip(), token.content, lines[token.map[0]].strip()
            if token.info.startswith("{"):
                yield from blocks(token.content)


def runs(language, before):
    return language == "python" or before == "<!-- tested -->"


def name(page):
    return str(page.relative_to(ROOT))


WITH_EXAMPLES = [p for p in PAGES if any(runs(b[0], b[2]) for b in blocks(p.read_text()))]


# Each block starts a process, so `make test-examples` has the guides.
@pytest.mark.parametrize(
    "page", [later(p) if p.parent.name == "guides" else p for p in WITH_EXAMPLES], ids=name
)
def test_examples_run(page, tmp_path):
    assert run_examples(page, tmp_path)


def run_examples(page, tmp_path, compare_output=True):
    """Run a page's blocks, and return how many there were."""
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "CUDA_VISIBLE_DEVICES": "",  # The pages show what a machine with no GPU prints.
        "MPLBACKEND": "agg",
    }
    printed, count = None, 0
    for language, code, before in blocks(page.read_text()):
        if before == "<!-- output -->" and compare_output:
            # Three dots stand for what differs between machines.
            pattern = ".*".join(map(re.escape, code.strip().split("...")))
            assert re.fullmatch(pattern, printed.strip(), re.DOTALL), f"it printed:\n{printed}"
        elif runs(language, before):
            # A file, since processes that a block starts may import it again.
            script = tmp_path / ("example.py" if language == "python" else "example.sh")
            script.write_text(code)
            runner = [sys.executable] if language == "python" else ["bash", "-e"]
            done = subprocess.run(
                [*runner, script], cwd=tmp_path, env=environment, capture_output=True, text=True
            )
            assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
            printed, count = done.stdout, count + 1
    return count


def test_every_command_line_names_real_commands_and_options():
    """This also covers the lines that need a GPU, a cluster or another library."""
    root, seen = get_command(build_app()), 0
    for page in PAGES:
        scripts = [code for language, code, _ in blocks(page.read_text()) if language in SHELLS]
        for line in re.findall(
            r"^(?:\$ )?refimpl (.*)", "".join(scripts).replace("\\\n", ""), re.M
        ):
            command, words = root, shlex.split(line, comments=True)
            while getattr(command, "commands", None) and words != ["--help"]:
                assert words[0] in command.commands, f"{name(page)}: refimpl {line}"
                command = command.commands[words.pop(0)]
            known = {"--help"}.union(*(p.opts + p.secondary_opts for p in command.params))
            for word in words:
                if word in ("|", "&&") or (command.name == "launch" and word.endswith(".py")):
                    break  # What follows belongs to another program.
                if word.startswith("--"):
                    assert word.partition("=")[0] in known, f"{name(page)}: refimpl {line}"
            seen += 1
    assert seen


def test_the_readme_links_to_files_that_exist():
    """Sphinx checks the manual's links, but never sees the README."""
    targets = re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text())
    assert targets
    assert [t for t in targets if "://" not in t and not (ROOT / t).exists()] == []


def stored(name):
    return results.load(ROOT / f"docs/measurements/{name}.json")


PERFORMANCE = (ROOT / "docs/performance.md").read_text()


@pytest.mark.parametrize("name", ["gpu", "gpu-losses"])
def test_the_performance_page_quotes_the_stored_losses(name):
    for found in stored(name).by_case().values():
        copy = found[results.COPY].device_seconds
        passes = (found[each].device_seconds / copy for each in targets.PASSES if each in found)
        assert " | ".join(f"{x:.3f}" for x in (1e3 * copy, *passes)) in PERFORMANCE
        for it in (found[each] for each in (results.OURS, *results.PEERS) if each in found):
            wall, device = 1e3 * it.wall_seconds, 1e3 * it.device_seconds
            assert any(f"{wall:.2f} ({device:.{digits}f}" in PERFORMANCE for digits in (2, 3))


def test_the_performance_page_quotes_the_stored_host_times():
    for seconds in stored("gpu").host_seconds.values():
        assert f"| {1e6 * seconds:.0f} |" in PERFORMANCE
    mappings = [f"{1e6 * seconds:.0f}" for seconds in stored("gpu-layers").host_seconds.values()]
    for ours, theirs in zip(mappings[::2], mappings[1::2], strict=True):
        assert f"| {ours}, {theirs} |" in PERFORMANCE


def test_the_performance_page_quotes_the_stored_heads():
    runs = stored("gpu-head").by_case() | stored("gpu-head-model").by_case()
    shapes = [found for found in runs.values() if "eager" in found]

    def cell(found, name):
        ratio = found[name].wall_seconds / found[results.PRODUCTS].wall_seconds
        return f"{ratio:.2f}, {found[name].peak_bytes / 2**20:.0f}"

    rows = {name: " | ".join(cell(found, name) for found in shapes) for name in shapes[0]}
    quoted = re.findall(r"\| ((?:[\d.]+, \d+ \| ){3}[\d.]+, \d+) \|", PERFORMANCE)
    assert set(quoted) <= set(rows.values())
    assert all(row in quoted for name, row in rows.items() if results.is_peer(name))
