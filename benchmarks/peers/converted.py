"""Models in the peers' own formats, converted once and kept under build/."""

import subprocess
import sys
from pathlib import Path

from .process import ROOT


def converted(model: str, tool: str, *arguments: str) -> str:
    """`tool` takes the folder to write as its last argument."""
    folder = ROOT / "build/peers" / tool / model.replace("/", "--")
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        unfinished = folder.with_name(f"{folder.name}.part")
        subprocess.run([Path(sys.executable).with_name(tool), *arguments, unfinished], check=True)
        unfinished.rename(folder)
    return str(folder)
