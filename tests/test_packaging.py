"""Installed outside the checkout, and run from a folder with its own `flows/` and `tasks.py`."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.tensors import assert_same, exported, save_dcp, weights

ROOT = Path(__file__).parents[1]


def run(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"CC": "false", "CXX": "false"}  # as on a machine without a compiler
    words = list(map(str, command))
    result = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_it_runs_the_flow(tmp_path, origin):
    copy, environment, project = (tmp_path / name for name in ("copy", "venv", "project"))
    shutil.copytree(
        ROOT,
        copy,
        ignore=shutil.ignore_patterns(
            ".*", "tests", "*.egg-info", "build", "ckptflow-demo", "*.so"
        ),
    )
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", copy)
        (package,) = copy.glob("dist/*.whl")
    else:
        for words in ("init", "add .", "-c user.name=t -c user.email=t@example.com commit -m all"):
            run("git", *words.split(), cwd=copy)
        package = f"git+file://{copy}"
    # The dependencies are borrowed. Their folder is only on the path, so its editable hook is off.
    venv.create(environment)
    python = environment / "bin" / "python"
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ("--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed")
    run(python, "-m", "pip", "install", *options, package, cwd=tmp_path)
    shutil.rmtree(copy)

    (project / "flows").mkdir(parents=True)
    for own in ("tasks.py", "flows/__init__.py"):
        (project / own).write_text("raise SystemExit('the user\\'s own module was imported')")
    where = run(
        python,
        "-c",
        "import ckptflow.cli, ckptcore; print(*ckptflow.cli.__path__, *ckptcore.__path__)",
        cwd=project,
    )
    assert all(path.startswith(str(packages)) for path in where.split())
    save_dcp({"model": weights()}, project / "step-1")
    run(environment / "bin" / "ckptflow", "convert", "step-1", "model", cwd=project)
    assert_same(exported(project / "model"), weights())


def requirements(*extras):
    """The names of the packages that an install with these extras asks for."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = [line for extra in extras for line in project["optional-dependencies"][extra]]
    wanted = [Requirement(line) for line in (*project["dependencies"], *listed)]
    own = [requirements(*each.extras) for each in wanted if each.name == "ckptflow"]
    return {each.name for each in wanted}.union(*own) - {"ckptflow"}


def test_the_hf_extra_gives_the_whole_product():
    assert {"prefect", "httpx", "transformers"} <= requirements("hf")
    assert "prefect" in requirements("service") & requirements("dask")


def link_installed(names, packages):
    """Link these distributions and all that they require into `packages`, and nothing else."""
    pending, linked = [(name, "") for name in names], set()
    while pending:
        name, extra = wanted = pending.pop()
        if wanted in linked:
            continue
        linked.add(wanted)
        found = metadata.distribution(name)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / top).is_symlink():
                (packages / top).symlink_to(found.locate_file(top))
        for each in map(Requirement, found.requires or ()):
            if not each.marker or each.marker.evaluate({"extra": extra}):
                pending += [(each.name, its_extra) for its_extra in ("", *each.extras)]


def test_without_prefect(tmp_path):
    """In an environment that has only what a plain `pip install .` brings."""
    venv.create(environment := tmp_path / "venv")
    (packages,) = environment.glob("lib/*/site-packages")
    link_installed(requirements(), packages)
    for name in ("ckptcore", ".typing/ckptflow"):
        (packages / Path(name).name).symlink_to(ROOT / name)
    python = (environment / "bin" / "python", "-I")
    ckptflow = (*python, "-m", "ckptflow.cli")
    save_dcp({"model": weights()}, tmp_path / "runs/step-1")

    run(*ckptflow, "convert", "runs/step-1", "models/step-1", "--direct", cwd=tmp_path)
    assert_same(exported(tmp_path / "models/step-1"), weights())
    roots = ("--source-root", "runs", "--dest-root", "models")
    assert "exported" in run(*ckptflow, "status", *roots, cwd=tmp_path)
    look = "import ckptcore; print(len(ckptcore.open_checkpoint('models/step-1').tensors))"
    assert run(*python, "-c", f"from ckptflow.client import notify; {look}", cwd=tmp_path) == "3\n"
    for arguments in (("convert", "runs/step-1", "other"), ("serve", *roots), ("demo",)):
        refused = subprocess.run([*ckptflow, *arguments], cwd=tmp_path, capture_output=True)
        assert refused.returncode == 2 and b"needs Prefect" in refused.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["models", "runs", "venv"]
