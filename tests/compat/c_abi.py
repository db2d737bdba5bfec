"""usage: c_abi.py HEADER

Prints, a line each, what a compiled program relies on in a C header: prototypes, the values of
constants, and the layouts of structs. A compatible change only adds lines. The numbers are the C
compiler's own.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path


def without_parameter_names(declaration: str) -> str:
    return re.sub(r"(?:(?<=[^(]\*)| )\w+(?=[,)])", "", " ".join(declaration.split()))


def say(text: str, number: str | None = None) -> str:
    if number is None:
        return f'puts("{text}");'
    return f'printf("{text} %lld\\n", (long long)({number}));'


def layout(struct: str, body: str) -> Iterator[str]:
    fields = [without_parameter_names(field) for field in body.split(";")[:-1]]
    yield say(f"{struct} is aligned to", f"_Alignof({struct})")
    if not fields[0].endswith(" size"):
        yield say(f"{struct} cannot grow, and has the size", f"sizeof({struct})")
    for field in fields:
        name = re.search(r"\(\*(\w+)\)", field) or re.search(r"(\w+)(\[\d+\])?$", field)
        if not name:
            sys.exit(f"cannot find the name of {field} in {struct}")
        yield say(f"{struct} has {field} at", f"offsetof({struct}, {name[1]})")


def statements(code: str) -> Iterator[str]:
    macros = re.findall(r"^#define (PINFOLD_\w+) +\S", code, re.M)
    code = re.sub(r"^#.*", "", code, flags=re.M)
    for name in macros + re.findall(r"\b(PINFOLD_\w+) =", code):
        if not name.startswith("PINFOLD_VERSION"):
            yield say(f"{name} is", name)
        else:
            yield say(f"{name} is defined")
    for struct, body in re.findall(r"(struct pinfold_\w+) \{(.*?)\}", code, re.S):
        yield from layout(struct, body)
    for declaration in re.sub(r"\{.*?\}", "", code, flags=re.S).split(";"):
        if "pinfold_" in declaration and not re.fullmatch(r"\s*struct \w+\s*", declaration):
            yield say(without_parameter_names(declaration))


def main(header: Path) -> None:
    code = subprocess.check_output(["cc", "-E", "-P", "-dD", header], text=True)
    includes = f'#include <stddef.h>\n#include <stdio.h>\n#include "{header}"\n'
    source = includes + "int main(void) {\n" + "\n".join(statements(code)) + "\n}\n"
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/facts"
        subprocess.run(["cc", "-o", program, "-x", "c", "-"], input=source, text=True, check=True)
        subprocess.run([program], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
