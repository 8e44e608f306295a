"""Make a folder of the wheels that a machine with torch and transformers may lack, for `make qualify`."""

import argparse
import importlib
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "wheels"
# What the parts need beside the usual companions of torch and transformers, such as NumPy, pyarrow and rich.
PACKAGES = (
    *("hydra-core", "omegaconf", "chardet", "xopen", "pillow", "backports.zstd"),
    *("lightning", "lightning-utilities", "torchmetrics", "peft", "accelerate", "psutil"),
    *("pydantic", "pydantic_core", "annotated-types", "typing-inspection"),
)
SOURCE_ONLY = "antlr4-python3-runtime"  # plain Python, so a wheel built here runs anywhere
_PYTHONS = ("3.11", "3.12", "3.13")
_GLIBC_MINORS = (17, 24, 27, 28)


class WheelError(Exception):
    """pip failed. The message says how."""


def download(folder: Path, packages: list[str], pythons: list[str], machine: str) -> None:
    """At the versions that the tests run with."""
    common = ["--no-deps", "--constraint", str(ROOT / "constraints.txt")]
    _pip("wheel", *common, "--wheel-dir", str(folder), SOURCE_ONLY)
    platforms = [f"--platform=manylinux{tag}_{machine}" for tag in (2014, *(f"_2_{n}" for n in _GLIBC_MINORS))]
    for python in pythons:
        has_zstd = tuple(map(int, python.split(".")[:2])) >= (3, 14)
        wanted = [name for name in packages if not (has_zstd and name == "backports.zstd")]
        target = ["--only-binary=:all:", f"--python-version={python}", *platforms]
        _pip("download", *common, *target, "--dest", str(folder), *wanted)


@contextmanager
def missing_installed(folder: Path) -> Iterator[list[str]]:
    """Inside, this process and its children can import those of the folder's packages that the environment lacks."""
    names = sorted({path.name.partition("-")[0] for path in folder.glob("*.whl")})
    missing = [name for name in names if not _is_installed(name)]
    if not missing:
        yield []
        return
    with tempfile.TemporaryDirectory(prefix="qualify-site-") as site:
        offline = ["--isolated", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir"]
        _pip("install", *offline, "--find-links", str(folder), "--target", site, *missing)
        sys.path.append(site)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), site]))
        importlib.invalidate_caches()
        yield missing


def _is_installed(name: str) -> bool:
    if name == "backports_zstd" and sys.version_info >= (3, 14):
        return True
    return any(metadata.distributions(name=name))


def _pip(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise WheelError(f"pip {arguments[0]} failed: {done.stderr.strip().rpartition(os.linesep)[2]}")


def _python_version(text: str) -> str:
    if not re.fullmatch(r"3\.\d+", text):
        raise argparse.ArgumentTypeError(f"{text} is not a version such as 3.12")
    return text


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m qualify.wheels", description=__doc__)
    parser.add_argument("packages", nargs="*", metavar="PACKAGE", help="further ones, without their dependencies")
    parser.add_argument("--out", type=Path, default=FOLDER, help="default: wheels/ in the checkout")
    parser.add_argument("--python", type=_python_version, help=f"that machine's; default: {', '.join(_PYTHONS)}")
    parser.add_argument("--machine", choices=("x86_64", "aarch64"), help="its processor; default: as this one's")
    args = parser.parse_intermixed_args()
    machine = args.machine or ("aarch64" if platform.machine() == "aarch64" else "x86_64")
    try:
        download(args.out, [*PACKAGES, *args.packages], [args.python] if args.python else list(_PYTHONS), machine)
    except WheelError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    sizes = [path.stat().st_size for path in args.out.glob("*.whl")]
    print(f"{args.out} has {len(sizes)} wheels, {sum(sizes) / 2**20:.0f} MiB. Copy it along with the checkout.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
