"""Checks that includes between the folders of src/ point one way, as ARCHITECTURE.md maps them."""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

SOURCES = Path(__file__).resolve().parent.parent / "src"
# From the bottom up. A folder may include itself and those of earlier layers.
LAYERS = [
    {"base"},
    {"fingerprint"},
    {"trace", "gpu"},
    {"graph", "record"},
    {"align"},
    {"model"},
    {"analysis", "import", "catalogue", "confirm"},
    {"driver"},
    {"report"},
    {"cli"},
]
LAYER_OF = {folder: number for number, layer in enumerate(LAYERS) for folder in layer}
# The analysis must work from traces alone.
ONLY_INCLUDED_BY = {"record": {"cli"}, "gpu": {"record", "cli"}}


def includes() -> Iterator[tuple[Path, Path]]:
    for source in sorted(SOURCES.rglob("*.[ch]")):
        for header in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE):
            if (SOURCES / header).exists():
                yield source.relative_to(SOURCES), Path(header)


def is_allowed(folder: str, included: str) -> bool:
    return folder == included or (
        LAYER_OF[included] < LAYER_OF[folder] and folder in ONLY_INCLUDED_BY.get(included, {folder})
    )


def problems() -> Iterator[str]:
    unknown = {path.name for path in SOURCES.iterdir() if path.is_dir()} - LAYER_OF.keys()
    if unknown:
        yield f"give src/{min(unknown)} a layer in {Path(__file__).name} and in ARCHITECTURE.md"
        return
    folders: TopologicalSorter[str] = TopologicalSorter()
    for source, header in includes():
        if not is_allowed(source.parts[0], header.parts[0]):
            yield f"src/{source} includes {header}, against the order of layers in ARCHITECTURE.md"
        elif source.parent != header.parent:
            folders.add(str(source.parent), str(header.parent))
    try:
        folders.prepare()
    except CycleError as cycle:
        yield f"these folders include each other in a circle: {', '.join(cycle.args[1])}"


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or 0)
