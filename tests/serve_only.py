"""A virtual environment with only what `make serve` installs, and none of the tests' packages."""

import re
import sysconfig
import venv
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def make_environment(folder: Path) -> Path:
    """Links to the packages of the running environment, and returns its folder of commands."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    [extras] = re.findall(r"/\.serve: .*\n.*'\.(.*)'", (ROOT / "Makefile").read_text())
    for found in required_by(Requirement(f"hornbeam{extras}"), set()):
        for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(found.locate_file(name))
    command = folder / "bin/hornbeam"
    command.write_text(f"#!{folder}/bin/python\nfrom hornbeam.app.cli import main\nmain()\n")
    command.chmod(0o755)
    return folder / "bin"


def required_by(requirement: Requirement, seen: set):
    """Yields the installed distribution that meets `requirement`, and all that it needs."""
    installed = sysconfig.get_path("purelib")  # The checkout may hold older metadata of its own.
    [found] = Distribution.discover(name=requirement.name, path=[installed])
    for extra in ("", *requirement.extras):
        if (found.name, extra) not in seen:
            seen.add((found.name, extra))
            yield found
            for needed in map(Requirement, found.requires or ()):
                if not needed.marker or needed.marker.evaluate({"extra": extra}):
                    yield from required_by(needed, seen)
