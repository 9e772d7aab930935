"""The commands in the docs run, at a reduced size, and the option reference is current."""

import re
import shlex
import subprocess
import sys

import pytest
from helpers import BRIEF, PAIRS, ROOT, flags, must_run, write_lines

from nmt_jax.cli.main import COMMANDS
from nmt_jax.config.reference import reference


def blocks(page, language):
    text = (ROOT / page).read_text("utf-8").replace("\\\n", "")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize(
    ("page", "least"), [("README.md", 2), ("docs/tutorial.md", 6), ("docs/experiments.md", 7)]
)
def test_the_commands_run(page, least, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    parts = {"train": PAIRS[:200], "test": PAIRS[200:204], "plain": PAIRS[204:210]}
    for part, pairs in parts.items():
        for language, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
            write_lines(tmp_path / f"{part}.{language}", lines)
    results = []
    # Those with a published model would download it.
    own = (block for block in blocks(page, "bash") if "runs/en-fr" not in block)
    for line in "".join(own).splitlines():
        words, stdin = shlex.split(line, comments=True), ""
        if words[:1] == ["echo"]:
            stdin, words = words[1], words[3:]
        if words[:1] == ["sacrebleu"]:
            assert b"(p = " in subprocess.check_output([sys.executable, "-m", *words])
        elif words and words[0] not in ("pip", "make"):
            command = [words[1].removesuffix(".py"), *words[2:]]
            results.append(must_run(*command, *flags(BRIEF) * (command[0] == "train"), stdin=stdin))
    assert len(results) >= least and any("BLEU|" in result.err for result in results)
    for code in blocks(page, "python"):
        exec(code, {})


def test_the_option_reference_is_current():
    assert (ROOT / "docs/options.md").read_text("utf-8") == reference()


def test_links_between_pages_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
                assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], (
                    page
                )


def test_help_does_not_wait_for_jax():
    script = (
        "import sys; from nmt_jax.cli.main import COMMANDS, run\n"
        "assert not any(run([command, '--help']) for command in COMMANDS)\n"
        "assert 'jax' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert output.count("usage: nmt-jax") == len(COMMANDS)
