"""Fails if the files and folders of any folder of a crate import each other in a circle.

usage: import_circles.py CRATE_ROOT...

Re-exports are followed, and tests and comments are left out. A module that must be in a circle
says why in its head comment, in a sentence with the words "in a circle".
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Module = tuple[str, ...]

REEXPORT = re.compile(r"\bpub(?:\([^)]*\))? use ([^;]+);")
USE = re.compile(r"^ *use ([\w\s:{},*]+);", re.M)
PATH = re.compile(r"\b(?:crate|super|self)(?:::\w+)+")


def leaves(tree: str) -> Iterator[Module]:
    """The paths that `a::{b, c::{d, e}}` names."""
    prefixes: list[Module] = [()]
    path: Module = ()
    for word in re.findall(r"\w+|[{},]", re.sub(r"\bas \w+", "", tree) + ","):
        if word == "{":
            prefixes.append(path)
        elif word in ",}":
            if path != prefixes[-1]:
                yield path
            if word == "}":
                prefixes.pop()
            path = prefixes[-1]
        else:
            path += (word,)


class Crate:
    def __init__(self, root: Path) -> None:
        self.code: dict[Module, str] = {}
        self.excused: set[Module] = set()
        for file in root.parent.rglob("*.rs"):
            parts = file.relative_to(root.parent).with_suffix("").parts
            if parts[0] == "bin" or "tests" in parts:
                continue
            module = parts[:-1] if file == root or parts[-1] == "mod" else parts
            text = re.split(r"^#\[cfg\(.*\btest\b.*\]\nmod \w+ \{", file.read_text(), flags=re.M)[0]
            if re.search(r"^//!.*in a circle", text, flags=re.M):
                self.excused.add(module)
            self.code[module] = re.sub(r"//.*", "", text)

    def resolve(self, at: Module, path: Module) -> Module | None:
        """The module that defines what `path` names, or None if another crate does."""
        if path[0] not in ("crate", "super", "self") and at + path[:1] not in self.code:
            return None
        for word in path:
            if word == "crate":
                at = ()
            elif word == "super":
                at = at[:-1]
            elif at + (word,) in self.code:
                at += (word,)
            elif word != "self":
                exports = (leaf for use in REEXPORT.findall(self.code[at]) for leaf in leaves(use))
                return next((self.resolve(at, leaf) for leaf in exports if leaf[-1] == word), at)
        return at

    def imports(self, module: Module) -> set[Module]:
        code = REEXPORT.sub("", self.code[module])
        paths = [leaf for use in USE.findall(code) for leaf in leaves(use)]
        paths += [tuple(path.split("::")) for path in PATH.findall(USE.sub("", code))]
        return {to for path in paths if (to := self.resolve(module, path)) is not None}

    def circles(self) -> Iterator[str]:
        folders: defaultdict[Module, TopologicalSorter[str]] = defaultdict(TopologicalSorter)
        for module in self.code.keys() - self.excused:
            for to in self.imports(module) - {module}:
                ends = module + ("mod",), to + ("mod",)
                depth = next(at for at, pair in enumerate(zip(*ends)) if pair[0] != pair[1])
                folders[module[:depth]].add(ends[0][depth], ends[1][depth])
        for folder, graph in folders.items():
            try:
                graph.prepare()
            except CycleError as error:
                yield f"{'/'.join(folder) or 'the top'}: {' -> '.join(reversed(error.args[1]))}"


def main() -> None:
    found = [f"{root}, {circle}" for root in sys.argv[1:] for circle in Crate(Path(root)).circles()]
    if found:
        sys.exit("these import each other in a circle:\n" + "\n".join(found))


if __name__ == "__main__":
    main()
