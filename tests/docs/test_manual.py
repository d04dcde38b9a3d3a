"""The examples of the README and of docs/ run, and the reference pages leave nothing out.

Fenced `python` blocks, and the `segment` commands of fenced `sh` blocks, run in the order of their
page, in the directory that conftest.py builds. Commands anywhere else must at least parse.
"""

import re
import shlex
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from matplotlib import pyplot

import segment
from segment import simulate, stats
from segment.cli import COMMANDS, main
from segment.cli.cohort import bids_app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAMS = {"segment": main, "segment-bids": bids_app}
NEEDS_A_CLUSTER = re.compile(r"--scheduler|scheduler=")
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def read_page(page):
    return page.read_text(encoding="utf-8")


def list_commands(script):
    """The words of each call of segment. Installing, testing and the like are skipped."""
    lines = re.split(r"\n|&&", script.replace("\\\n", " "))
    calls = (line for line in lines if line.split() and line.split()[0] in PROGRAMS)
    return [shlex.split(line, comments=True) for line in calls]


def list_examples(page):
    """Python as text, and commands as lists of words."""
    examples = []
    for language, code in BLOCK.findall(read_page(page)):
        examples += {"python": [code], "sh": list_commands(code)}.get(language, [])
    return [example for example in examples if not NEEDS_A_CLUSTER.search(str(example))]


def parse_command(program, *arguments):
    command = PROGRAMS[program]
    if command is main and arguments[0] in COMMANDS:
        command, arguments = main.get_command(None, arguments[0]), arguments[1:]
    return command.make_context(program, list(arguments)).params


@pytest.mark.parametrize("page", [p for p in PAGES if list_examples(p)], ids=lambda page: page.name)
@pytest.mark.usefixtures("in_study")
def test_the_examples_of_a_page_run(page):
    pyplot.switch_backend("agg")
    names = {}
    for example in list_examples(page):
        if isinstance(example, str):
            exec(compile(example, f"an example of {page.name}", "exec"), names)
        else:
            outcome = CliRunner().invoke(PROGRAMS[example[0]], example[1:], catch_exceptions=False)
            assert outcome.exit_code == 0, f"{shlex.join(example)}\n{outcome.output}"
            reports = re.findall(r"^Open (.*)", outcome.stderr, re.MULTILINE)
            assert all(Path(report).is_file() for report in reports), reports
    pyplot.close("all")


def test_every_command_in_the_help_or_indented_in_a_page_parses():
    helps = [bids_app.epilog, main.epilog, *(main.get_command(None, c).epilog for c in COMMANDS)]
    indented = (re.findall(r"^    .*", BLOCK.sub("", read_page(p)), re.MULTILINE) for p in PAGES)
    commands = list_commands("\n".join([*helps, *(line for lines in indented for line in lines)]))
    assert len(commands) > len(COMMANDS)
    for words in commands:
        assert parse_command(*words), words


@pytest.mark.parametrize("name", COMMANDS)
def test_the_page_of_commands_names_every_option(name):
    page = read_page(ROOT / "docs/commands.md")
    assert f"segment {name} " in page
    named = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", page))
    options = [p for p in main.get_command(None, name).params if isinstance(p, click.Option)]
    assert not [option.opts for option in options if not named & set(option.opts)]


@pytest.mark.parametrize("module", [segment, stats, simulate], ids=lambda module: module.__name__)
def test_the_python_reference_names_all_that_is_public(module):
    named = set(re.findall(r"\w+", read_page(ROOT / "docs/python.md")))
    assert set(module.__all__) - named <= {"__version__"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_within_the_project_leads_to_a_file_and_its_heading(page):
    def list_anchors(file):
        headings = re.findall(r"^#+ (.*)", BLOCK.sub("", read_page(file)), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    links = re.findall(r"\]\(([^):#]*)#?([^):]*)\)", BLOCK.sub("", read_page(page)))
    for name, anchor in links:
        target = page.parent / (name or page.name)
        assert target.exists(), name
        assert not anchor or anchor in list_anchors(target), f"{name}#{anchor}"
