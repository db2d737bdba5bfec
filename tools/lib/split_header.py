"""usage: cbindgen ... | split_header.py CAPI OUT

Deals cbindgen's declarations out to the headers that CAPI/headers.toml lists, and writes them and
the umbrella pinfold.h in OUT. cbindgen alone writes one file, with every type ahead of every call.
"""

import re
import sys
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

LICENCE = "/* SPDX-License-Identifier: MIT OR Apache-2.0 */"
GENERATED = "/* Generated from src/capi by tools/header. */"
CONVENTIONS = """\
 * Calls give 0 or a negative errno, and write their outputs only on success;
 * pinfold_last_error() has the cause and the remedy. They are thread-safe, but
 * not for signal handlers. The caller owns every pointer that it passes, and the
 * library keeps none after a call, unless that call says otherwise.
 *
 * A struct that starts with `size` can grow: zero it, then set that to its sizeof."""
WIDTH = 100
NAME = r"\b(?:pinfold|PINFOLD)_\w+"
RUST_ITEM = re.compile(rf"^pub (?:\S+ )*?(?:const|struct|enum|union|type|fn) ({NAME})", re.M)


@dataclass
class Header:
    name: str
    about: str
    items: list[str]
    forward: set[str]
    includes: set[str] = field(default_factory=set)
    body: dict[str, str] = field(default_factory=dict)


def code_of(declaration: str) -> str:
    return re.sub(r"/\*.*?\*/", "", declaration, flags=re.S)


def compact(declaration: str) -> str:
    """Puts each comment of one line on one line."""

    def join(comment: re.Match[str]) -> str:
        line = f"{comment[1]}/** {comment[2]} */"
        return line if len(line) <= WIDTH else comment[0]

    return re.sub(r"^( *)/\*\*\n *\* (.*)\n *\*/", join, declaration, flags=re.M)


def read_declarations(text: str) -> dict[str, str]:
    declarations = {}
    for block in text.strip().split("\n\n"):
        code = code_of(block).strip()
        name = (
            re.match(rf"#define ({NAME})", code)
            or re.search(rf"({NAME});$", code)
            or re.search(rf"({NAME})\)?\(", code)
        )
        if not name:
            sys.exit(f"cannot tell what this declares:\n{block}")
        declarations[name[1]] = compact(block.strip())
    return declarations


def read_layout(capi: Path, declarations: dict[str, str]) -> list[Header]:
    headers = []
    for name, table in tomllib.loads((capi / "headers.toml").read_text()).items():
        items = table.get("first", [])
        for file in table["files"]:
            found = RUST_ITEM.findall((capi / file).read_text())
            items += [item for item in found if item in declarations]
        headers.append(Header(name, table["about"], items, set(table.get("later", []))))
    if homeless := set(declarations).difference(*(header.items for header in headers)):
        sys.exit(f"add to {capi}/headers.toml the files of {', '.join(sorted(homeless))}")
    return headers


def declare(item: str, header: Header, declarations: dict[str, str], homes: dict[str, str]) -> None:
    """Adds the item to the header, after what it cannot be compiled without."""
    if item in header.body:
        return
    code = code_of(declarations[item])
    header.forward.update(re.findall(r"struct (ibv_\w+)", code))
    for used in re.findall(NAME, code):
        if used == item or used not in declarations or used in header.body:
            continue
        if homes[used] != header.name:
            header.includes.add(homes[used])
        elif used not in header.forward:
            declare(used, header, declarations, homes)
    header.body[item] = declarations[item]


def guarded(guard: str, about: str, parts: list[str]) -> str:
    head = f"{LICENCE}\n{GENERATED}\n{about}"
    parts = [head, f"#ifndef {guard}\n#define {guard}", *parts, f"#endif /* {guard} */"]
    return "\n\n".join(part for part in parts if part) + "\n"


def render(header: Header) -> str:
    about = f"/* {header.about} See pinfold.h for the conventions. */"
    if header.name == "cache":
        about = f"/*\n * {header.about}\n *\n{CONVENTIONS}\n */"
    elif len(about) > WIDTH:
        about = f"/*\n * {header.about}\n * See pinfold.h for the conventions.\n */"
    return guarded(
        f"PINFOLD_{header.name.upper()}_H",
        about,
        [
            "#include <stddef.h>\n#include <stdint.h>",
            "\n".join(f'#include "{name}.h"' for name in sorted(header.includes)),
            '#ifdef __cplusplus\nextern "C" {\n#endif',
            "\n".join(f"struct {name};" for name in sorted(header.forward)),
            *header.body.values(),
            "#ifdef __cplusplus\n}\n#endif",
        ],
    )


def render_umbrella(headers: list[Header]) -> str:
    return guarded(
        "PINFOLD_H",
        "/*\n * pinfold: a memory-registration cache for RDMA. Start with pinfold/cache.h.\n"
        f" *\n{CONVENTIONS}\n */",
        [f'/* {header.about} */\n#include "pinfold/{header.name}.h"' for header in headers],
    )


def main(capi: Path, out: Path) -> None:
    declarations = read_declarations(sys.stdin.read())
    headers = read_layout(capi, declarations)
    homes = {item: header.name for header in headers for item in header.items}
    (out / "pinfold").mkdir()
    for header in headers:
        for item in header.items:
            declare(item, header, declarations, homes)
        (out / "pinfold" / f"{header.name}.h").write_text(render(header))
    (out / "pinfold.h").write_text(render_umbrella(headers))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
