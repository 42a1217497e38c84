"""The project's checks. `make test` runs them all; `make test ARGS="-s floors"` runs one."""

import tarfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests", "floors"]
nox.options.reuse_venv = "yes"
nox.options.stop_on_first_error = True

TEST_TOOLS = ["pytest", "hypothesis", "scipy", "tensorboard"]
OUR_MODELS = "_arm or _aps or _cifar"


@nox.session
def lint(session: nox.Session) -> None:
    """Style, on all code."""
    session.install("ruff")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def tests(session: nox.Session) -> None:
    """Types, our tests and timm's, on the newest releases. With arguments, pytest alone."""
    session.install("-e", ".[train]", *TEST_TOOLS, "pytest-timeout", "build", "mypy")
    if session.posargs:
        session.run("pytest", *session.posargs)
        return
    session.run("mypy")
    session.run("pytest", "--durations=10")
    _run_timms_model_tests(session)


@nox.session(python="3.10", venv_backend="rattler")
def floors(session: nox.Session) -> None:
    """The oldest supported Python, torch and timm, beside upstream's mmengine."""
    session.conda_install(
        "pytorch=2.1.*=cpu*", "torchvision=0.16.*=cpu*", "numpy<2", channel="conda-forge"
    )
    training = [
        "mmengine-lite==0.10.7",
        "opencv-python-headless<4.11",
        "matplotlib",
        "scikit-learn",
    ]
    session.install("-e", ".", "timm==1.0.8", "numpy<2", "setuptools<80", *training, *TEST_TOOLS)
    session.run("pytest", *(session.posargs or ["-m", "not slow"]))


def _run_timms_model_tests(session: nox.Session) -> None:
    """timm's tests/test_models.py, from the installed release's source, on our models."""
    folder = Path(session.create_tmp()).resolve()
    script = "from importlib.metadata import version; print(version('timm'))"
    version = str(session.run("python", "-c", script, silent=True)).strip()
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
