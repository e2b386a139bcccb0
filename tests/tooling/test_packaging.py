"""The package as users get it: built, installed away from the checkout, and run there."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytest.importorskip("build")
pytest.importorskip("hatchling")

ROOT = Path(__file__).parents[2]
SHIPPED = ("gpuconv", "kernels", "pyproject.toml", "README.md", "LICENSE", ".gitignore")

USE = """
import sys
from pathlib import Path

site = Path(sys.argv[1])
sys.path.insert(0, str(site))
import numpy as np, gpuconv
from gpuconv._cuda import algorithms, model
from gpuconv._cuda.runtime import compiler

assert Path(gpuconv.__file__).is_relative_to(site), gpuconv.__file__
assert compiler.SOURCES.is_relative_to(site), compiler.SOURCES
operands = np.ones((6, 6)), np.ones((3, 3))
assert gpuconv.conv2d(*operands, device="cpu").tolist() == [[9] * 4] * 4

problem = gpuconv.explain(gpuconv.conv2d, *operands, device="cpu").problem
program = algorithms.dense_programs(problem, model.REFERENCE_CARDS["sm_80"])["direct"]
cubin, _ = compiler.compile_kernel(program.launches[0].kernel)
assert cubin.startswith(b"\\x7fELF")
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree's sources, so that uncommitted changes are tested."""
    folder = tmp_path_factory.mktemp("repository")
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    settings = ("user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false")
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Sources"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, which therefore has to be complete too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=repository)
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_holds_the_package_and_its_kernels_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT).as_posix() for path in (ROOT / "gpuconv").rglob("*.py")}
    kernels = {f"gpuconv/kernels/{path.name}" for path in (ROOT / "kernels").iterdir()}
    assert "gpuconv/kernels/direct.cu" in kernels
    assert names == {*modules, *kernels, "gpuconv/py.typed"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_and_compiles_its_kernels(source, wheel, repository, tmp_path):
    requirement = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"
    site = tmp_path / "site"
    install = sys.executable, "-m", "pip", "install", *offline, "--target", site
    run(*install, requirement, cwd=tmp_path)
    run(sys.executable, "-I", "-c", USE, site, cwd=tmp_path)
