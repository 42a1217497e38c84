"""The project's checks. `make test` runs each session; `make test ARGS="-s classic"` runs one."""

import os
import tarfile
from pathlib import Path

import nox

nox.options.reuse_venv = "yes"
nox.options.stop_on_first_error = True

RUNS_ALL = bool(os.environ.get("ARM_PLUGIN_TEST_ALL"))  # set by `make test-all`
TEST_TOOLS = ["pytest", "pytest-xdist", "hypothesis", "scipy"]
# What depends most on the release of torch, timm or mmengine.
VERSION_SENSITIVE = [
    "tests/openmmlab",
    "tests/checkpoints/test_files.py",
    "tests/cli/test_info.py",
    "tests/inference/test_saving.py",
    "tests/models/test_contract.py",
    "tests/models/test_loading.py",
    "tests/ops/test_eager_paths.py",
    "tests/test_stored.py",
    "tests/training/test_resuming.py",
]
# The smallest of each kind. The others differ from these in their sizes alone.
OUR_MODELS = (
    "swin_t_a or deit_t_arm or deit_s_aps or resnet18_aps or resnet50_aps or resnet20_cifar"
)


@nox.session
def lint(session: nox.Session) -> None:
    """Style, on all code."""
    session.install("ruff")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def tests(session: nox.Session) -> None:
    """Types and tests, on the newest releases. With arguments, pytest alone."""
    tools = [*TEST_TOOLS, "tensorboard", "build", "mypy", "numba", *["wandb"] * RUNS_ALL]
    _install(session, *tools, extras=("train", "audit", "export", "huggingface", "video"))
    # These would replace the headless OpenCV.
    session.install("--no-deps", "imagecorruptions-imaug", "trackers>=2.6,<3")
    session.install("segmentation-models-pytorch", "supervision", "rich")
    if not session.posargs:
        session.run("mypy")
    _pytest(session, [])


@nox.session(python="3.10", venv_backend="rattler")
def classic(session: nox.Session) -> None:
    """Upstream OpenMMLab, on the oldest supported Python, torch and timm."""
    session.conda_install("mmcv=2.1.0=cpu*", "torchvision=0.16.*=cpu*", channel="conda-forge")
    hosts = ["mmdet==3.3.0", "mmsegmentation==1.2.2", "ftfy", "regex"]
    hosts += ["mmpretrain==1.2.0"] * RUNS_ALL
    limits = ["numpy<2", "opencv-python-headless<4.11", "setuptools<80", "huggingface_hub<1"]
    tools = [*TEST_TOOLS, "tensorboard", "scikit-learn", "scikit-image"]
    _install(session, "timm==1.0.8", *hosts, *limits, *tools)
    session.run("arm-plugin", "doctor")
    _pytest(session, [] if RUNS_ALL else VERSION_SENSITIVE, skipped=("slow",))


@nox.session(python="3.11", venv_backend="rattler")
def current(session: nox.Session) -> None:
    """The OneDL fork of OpenMMLab, and the newest timm's own tests."""
    session.conda_install("mmcv=2.2.0=cpu*", "torchvision=*=cpu*", channel="conda-forge")
    # Each pair shares its files, and opencv-python needs a libGL that servers lack.
    remove = ["python", "-m", "pip", "uninstall", "--yes"]
    session.run_install(*remove, "mmengine-lite", "onedl-mmengine", silent=True)
    hosts = ["onedl-mmengine", "onedl-mmdetection", "onedl-mmsegmentation", "onedl-mmpretrain"]
    _install(session, *hosts, *TEST_TOOLS, "pytest-timeout")
    session.run_install(*remove, "opencv-python", "opencv-python-headless", silent=True)
    session.install("--no-deps", "opencv-python-headless")
    session.run("arm-plugin", "doctor")
    _pytest(session, ["tests/openmmlab"])
    if RUNS_ALL and not session.posargs:
        _run_timms_model_tests(session)


def _install(session: nox.Session, *packages: str, extras: tuple[str, ...] = ()) -> None:
    project = nox.project.load_toml("pyproject.toml")["project"]
    optional = [each for extra in extras for each in project["optional-dependencies"][extra]]
    session.install(*project["dependencies"], *optional, *packages)
    session.install("--no-deps", "-e", ".")


def _pytest(session: nox.Session, paths: list[str], skipped: tuple[str, ...] = ()) -> None:
    marks = " and ".join(f"not {mark}" for mark in (*skipped, *["exhaustive"] * (not RUNS_ALL)))
    # The tests are small, so a process for each core is faster than a thread for each.
    usual = ["-n", "auto", "--maxprocesses=8", "--dist=worksteal", "--durations=10", *paths]
    session.run("pytest", "-m", marks, *(session.posargs or usual), env={"OMP_NUM_THREADS": "1"})


def _run_timms_model_tests(session: nox.Session) -> None:
    """timm's tests/test_models.py, from the installed release's source, on our models."""
    folder = Path(session.create_tmp()).resolve()
    script = "from importlib.metadata import version; print(version('timm'))"
    version = str(session.run("python", "-c", script, silent=True) or "").strip()
    if not version:  # under --install-only
        return
    source = ["--no-deps", "--no-binary", "timm", "--dest", str(folder), f"timm=={version}"]
    session.run("pip", "download", *source, silent=True)
    with tarfile.open(folder / f"timm-{version}.tar.gz") as archive:
        suite = archive.extractfile(f"timm-{version}/tests/test_models.py")
        assert suite is not None
        (folder / "test_models.py").write_bytes(suite.read())
    (folder / "pytest.ini").write_text("[pytest]\nfilterwarnings = ignore\n")
    # The tests named "pretrained" would download every set of stock weights.
    selection = f"({OUR_MODELS}) and not pretrained"
    with session.chdir(folder):
        session.run("pytest", "-q", "-p", "arm_plugin", "-k", selection, "test_models.py")
