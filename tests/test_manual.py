"""Runs the examples of the README and the docs on the demo, a page at a time and in order."""

import os
import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from pointworld_assets.demo.replica import prepare_demo_home
from pointworld_assets.workspace.settings import Settings
from tests.services import accepts, free_port, running
from tests.world import COMMAND, wait_until

CHECKOUT = Path(__file__).parents[1]
# The step in developing.md changes the package, so test_assets.py runs it on a copy.
PAGES = [page for page in (CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))) if page.name != "developing.md"]
FROM_NOTHING = ("subsets.md", "python.md", "tutorial.md")
BLOCK = re.compile(r"(<!-- not run: .*? -->\n)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# A server is stopped once it answers.
SHELL = """
pointworld-assets() {
  case $1 in
    view|ui) python -m tests.test_manual "$@" ;;
    *) python -m pointworld_assets "$@" ;;
  esac
}
"""
COMPARE = "python -m tests.test_manual compare"


def compare():
    """The shown lines must be among those printed, in order. Three dots stand for any text."""
    printed = Path("printed.txt").read_text()
    rest = iter(printed.splitlines())
    for line in Path("shown.txt").read_text().splitlines():
        if line.strip() == "...":
            continue
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert any(re.fullmatch(pattern, other) for other in rest), f"{line!r} is not in: {printed}"


def script_of(page):
    parts = []
    for skipped, language, text in BLOCK.findall(page.read_text()):
        if skipped or not language:
            continue
        if language == "text":  # What the block before it prints.
            parts[-1] = f"{{\n{parts[-1]}\n}} > printed.txt 2>&1\ncat > shown.txt <<'END'\n{text}END\n{COMPARE}"
            continue
        named = re.match(r"# (\S+\.(py|yaml|toml))\b", text)
        if language == "sh":
            parts.append(text)
        elif named:
            parts.append(f"mkdir -p $(dirname {named[1]}); cat > {named[1]} <<'END'\n{text}END")
            parts += [f"pointworld-assets status --home $(dirname {named[1]})"] if language == "toml" else []
        else:
            assert language == "python", f"{page.name} has a block that no test runs: {text}"
            parts.append(f"cat > example.py <<'END'\n{text}END\npython example.py")
    return "\n".join(parts)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    home = tmp_path_factory.mktemp("manual") / "demo"
    subprocess.run([*COMMAND, "demo", "--no-ui", "--home", home], check=True)
    return home


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=lambda page: page.name)
def test_the_examples_run(page, demo, request):
    if page.name in FROM_NOTHING:
        prepare_demo_home(Path("pointworld-demo"))
    else:
        shutil.copytree(demo, "pointworld-demo")
    if "s3://" in script_of(page):
        request.getfixturevalue("s3").store.makedirs("my-bucket", exist_ok=True)
    Path("examples").symlink_to(CHECKOUT / "examples")
    os.environ.update(POINTWORLD_HOME="pointworld-demo", PYTHONPATH=str(CHECKOUT))
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    result = subprocess.run(["bash", "-exo", "pipefail", "-c", SHELL + script_of(page)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def test_links_lead_somewhere_and_every_setting_is_listed():
    for page in (*PAGES, CHECKOUT / "docs/developing.md"):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub("[`']", "", h.lower()).replace(" ", "-") for h in headings], (
                page.name,
                anchor,
            )
    listed = (CHECKOUT / "docs/commands.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name.upper()}`" not in listed] == []


if __name__ == "__main__" and sys.argv[1] == "compare":
    compare()
elif __name__ == "__main__":
    port = free_port()
    with open("said.txt", "w") as said, running([*COMMAND, *sys.argv[1:], "--port", port], stderr=said) as server:
        wait_until(lambda: server.poll() is not None or (accepts(port) and "Ctrl-C" in Path("said.txt").read_text()))
        print(printed := Path("said.txt").read_text(), file=sys.stderr)
        assert urllib.request.urlopen(re.search(r"http://\S+", printed)[0]).status == 200
