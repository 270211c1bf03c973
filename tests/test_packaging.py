"""The package works when installed outside the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from locations import ROOT

FAMILIES = ("agents", "envs", "shields", "evals")


def run(*command, **keywords):
    return subprocess.run(
        [str(part) for part in command], check=True, stdout=subprocess.PIPE, text=True, **keywords
    ).stdout


def install(source, target):
    run(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target", target, source)
    return {path.relative_to(target) for path in (target / "safegym").rglob("*.*") if path.suffix != ".pyc"}


def test_a_wheel_holds_the_families_under_safegym(tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(wheel)}}
    for family in FAMILIES:
        location = run(sys.executable, "-c", f"import safegym.{family} as family; print(family.__file__)", **outside)
        assert location.startswith(str(wheel))


@pytest.mark.long
def test_a_wheel_and_a_git_url_install_the_same_files_and_the_demo_runs(tmp_path):
    source = tmp_path / "source"
    for folder in ("safegym", *FAMILIES):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in ("init", "-q"), ("add", "."), ("commit", "-qm", "Source"):
        run(*git, *arguments)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)  # The sdist, then its wheel.
    site = tmp_path / "site"
    assert install(next(tmp_path.glob("*.whl")), site) == install(f"git+{source.as_uri()}", tmp_path / "from-git")
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "safegym"}

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import safegym.envs as e; print(e.__file__)", **outside).startswith(str(site))
    printed = json.loads(run(site / "bin" / "safegym", "demo", "--steps", 100_000, "--json", **outside))
    assert list(printed["runs"]) == ["unconstrained", "constrained", "shielded"]
    assert (
        printed["runs"]["shielded"]["training_violations"]
        == 0
        < printed["runs"]["unconstrained"]["training_violations"]
    )
    assert all(name in (tmp_path / printed["report"]).read_text(encoding="utf-8") for name in printed["runs"])
