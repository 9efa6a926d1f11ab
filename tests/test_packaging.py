"""Installed outside the checkout, and run from a folder with its own `flows/` and `tasks.py`."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.tensors import assert_same, exported, save_dcp, weights

ROOT = Path(__file__).parents[1]


def run(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_runs_the_flow(tmp_path, origin):
    copy, environment, project = (tmp_path / name for name in ("copy", "venv", "project"))
    shutil.copytree(
        ROOT,
        copy,
        ignore=shutil.ignore_patterns(".*", "tests", "*.egg-info", "build", "ckptflow-demo"),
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
