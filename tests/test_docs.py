"""The manual against the product. `sh` examples run. `console` ones need GPUs, so they are only parsed."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import pytest

from tests.support.cluster import Cluster
from tests.support.models import tiny_model
from tests.support.real import REAL_MODEL
from tests.support.shared import REPOSITORY
from warmroute import config, settings
from warmroute_workers.__main__ import main

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if examples(page, language)], ids=lambda page: page.name
    )


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    model = str(tiny_model(tmp_path_factory.mktemp("model")))
    with Cluster(model, served_model_name=None) as cluster:
        cluster.add_worker()
        yield model, cluster.add_router()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    modules = [name.replace(".", "/") + ".py" for name in re.findall(r"-m (tests[\w.]+)", text)]
    for path in modules + re.findall(r"`(tests/[\w/.]*)`", text):
        assert (REPOSITORY / path).exists(), path


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert [
        page.name for page in others if f"({page.relative_to(REPOSITORY)})" not in readme.read_text()
    ] == []


def test_the_changelog_and_the_helm_recipe_name_this_version():
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    assert re.findall(r"^## (\S+)", (REPOSITORY / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == version
    tags = re.findall(r"/warmroute-\w+:(\S+)", (REPOSITORY / "docs/recipes/helm.md").read_text())
    assert set(tags) == {version}


@pages_with("sh")
def test_shell_examples_run(page, fleet, tmp_path):
    model, router = fleet
    script = "\n".join(examples(page, "sh")).replace("curl ", "curl --fail ")
    script = script.replace(REAL_MODEL, model).replace("http://127.0.0.1:8000", router.url)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-e", "-c", script], cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True
    )
    assert done.returncode == 0 and done.stdout, done.stderr.decode()


@pages_with("console")
def test_console_examples_use_real_flags_and_targets(page):
    text = "".join(examples(page, "console")).replace("\\\n", "")
    for target in re.findall(r"^\$ make ([\w-]+)", text, re.MULTILINE):
        assert f"\n{target}:" in (REPOSITORY / "Makefile").read_text()
    for line in re.findall(r"^\$ warmroute (.*)", text, re.MULTILINE):
        name, *arguments = shlex.split(re.split(r" [|>] ", line)[0], comments=True)
        main.get_command(click.Context(main), name).make_context(name, arguments)


@pages_with("toml")
def test_toml_examples_load(page, tmp_path, monkeypatch):
    for example in examples(page, "toml"):
        for variable in re.findall(r'env = "(\w+)"', example):
            monkeypatch.setenv(variable, f"the-secret-in-{variable}")
        table = tomllib.loads(example)
        if "model_providers" not in table:  # Codex's file
            (file := tmp_path / "warmroute.toml").write_text(example)
            model = {} if "models" in table else {"model": "any"}
            loaded = config.load_settings({"config": str(file), **model}, learn_model=lambda given: given)
            assert loaded.models or loaded.upstreams


def test_the_page_on_configuration_has_every_setting():
    sections = ("Model", "Upstream", "Alias", "Tenant", "Server", "Engine", "Worker", "Up")
    names = {name for each in sections for name in getattr(settings, f"{each}Settings").__struct_fields__}
    rows = re.findall(r"^\| `(\w+)` \|", (REPOSITORY / "docs/configuration.md").read_text(), re.MULTILINE)
    assert set(rows) == names
