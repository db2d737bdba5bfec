"""usage: rust_api.py RELEASED.json CRATE.json

Prints, a line each, what a program may rely on in the crate that rustdoc described in CRATE.json.
A compatible change only adds lines, so what would break by an addition (the variants of an
exhaustive enum, the required items of a trait) is printed as one line.

Types are named by their paths in RELEASED.json, so that moving one behind a re-export is no change.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Json = Any
# The compiler implements these, and no stable program can name them.
UNSTABLE_TRAITS = ("Freeze", "UnsafeUnpin", "TrivialClone")


def kind_of(item: Json) -> tuple[str, Json]:
    ((kind, inner),) = item["inner"].items()
    return kind, inner


class Crate:
    def __init__(self, file: str, released: "Crate | None" = None) -> None:
        self.json = json.loads(Path(file).read_text())
        self.public = dict(self.walk("pinfold", self.item(self.json["root"])))
        known = (released or self).public
        preferred_last = sorted(self.public, key=lambda p: (p in known, -len(p), p))
        self.names = {self.public[path]["id"]: path for path in preferred_last}

    def item(self, id: int) -> Json:
        return self.json["index"].get(str(id))

    def items(self, ids: list[int | None]) -> list[Json]:
        return [self.item(id) for id in ids if id is not None]

    def walk(self, path: str, module: Json) -> Iterator[tuple[str, Json]]:
        for item in self.items(module["inner"]["module"]["items"]):
            name = item["name"]
            if use := item["inner"].get("use"):
                name, item = use["name"], self.item(use["id"]) or item
                if use["is_glob"] and "module" in item["inner"]:
                    yield from self.walk(path, item)
                    continue
            yield f"{path}::{name}", item
            if "module" in item["inner"]:
                yield from self.walk(f"{path}::{name}", item)

    def name(self, id: int, written: str) -> str:
        if id in self.names:
            return self.names[id]
        summary = self.json["paths"].get(str(id))
        is_foreign = summary and summary["crate_id"] != 0
        return "::".join(summary["path"]) if is_foreign else written.rpartition("::")[2]

    def show(self, node: Json) -> str:
        """Any part of a signature, less what is empty, and with names in place of ids."""
        match node:
            case {"id": id, "path": written, "args": arguments}:
                return self.name(id, written) + self.show(arguments)
            case {"resolved_path": one} | {"primitive": one} | {"generic": one}:
                return self.show(one)
            case {"angle_bracketed": {"args": arguments, "constraints": constraints}}:
                inside = ", ".join(map(self.show, arguments + constraints))
                return inside and f"<{inside}>"
            case {"inputs": inputs, "output": output, "is_c_variadic": _}:
                types = ", ".join(self.show(type) for _, type in inputs)
                receiver = "method" if inputs and inputs[0][0] == "self" else ""
                return f"{receiver}({types}) -> {self.show(output) or '()'}"
            case {"borrowed_ref": {"lifetime": lifetime, "is_mutable": is_mutable, "type": one}}:
                words = filter(None, [lifetime, is_mutable and "mut", self.show(one)])
                return "&" + " ".join(words)
            case {"trait_bound": {"trait": one, "generic_params": [], "modifier": "none"}}:
                return self.show(one)
            case {"name": _, "kind": {"type": {"is_synthetic": True}}}:
                return ""
            case {"name": name, "kind": kind}:
                return f"{name} {self.show(kind)}".strip()
            case {"type": one} | {"lifetime": one} if len(node) == 1:
                return self.show(one)
            case dict():
                shown = ((key, self.show(value)) for key, value in node.items())
                inside = ", ".join(f"{key}: {value}" for key, value in shown if value)
                return inside and f"{{{inside}}}"
            case list():
                inside = ", ".join(filter(None, map(self.show, node)))
                return inside and f"[{inside}]"
        return "" if node is None or node is False else str(node)

    def facts(self, path: str, item: Json) -> Iterator[str]:
        kind, inner = kind_of(item)
        is_exhaustive = "non_exhaustive" not in json.dumps(item["attrs"])
        yield f"{path} is a {kind}"
        for attribute in item["attrs"]:
            if "repr" in attribute:
                yield f"{path} has {self.show(attribute)}"
        if kind == "struct_field":
            yield f"{path}: {self.show(inner)}"
            return
        if "generics" in inner:
            yield f"{path} is generic over {self.show(inner['generics']) or 'nothing'}"
        match kind:
            case "function":
                yield f"{path} {self.show(inner['sig'])}"
                if inner["header"]["is_const"]:
                    yield f"{path} is const"
                if not inner["header"]["is_unsafe"]:
                    yield f"{path} is safe"
            case "constant" | "assoc_const" | "assoc_type" | "static" | "type_alias":
                yield f"{path}: {self.show(inner['type'])}"
                if value := inner.get("const", {}).get("value"):
                    yield f"{path} = {value}"
            case "struct" | "variant":
                yield from self.fields(path, inner["kind"], is_exhaustive)
                if discriminant := inner.get("discriminant"):
                    yield f"{path} = {discriminant['value']}"
            case "enum":
                variants = self.items(inner["variants"])
                if is_exhaustive:
                    yield f"{path} has only the variants {[each['name'] for each in variants]}"
                yield from self.members(path, variants)
            case "trait":
                yield from self.trait(path, inner)
        for block in self.items(inner.get("impls", [])):
            yield from self.implementation(path, block["inner"]["impl"])

    def members(self, path: str, members: list[Json]) -> Iterator[str]:
        for member in members:
            yield from self.facts(f"{path}::{member['name']}", member)

    def fields(self, path: str, shape: Json, is_exhaustive: bool) -> Iterator[str]:
        match shape:
            case {"tuple": ids}:
                has_private = None in ids
            case {"plain": named} | {"struct": named}:
                ids, has_private = named["fields"], named["has_stripped_fields"]
            case _:
                ids, has_private = [], False
        fields = self.items(ids)
        if is_exhaustive and not has_private:
            yield f"{path} has only the fields {sorted(field['name'] for field in fields)}"
        yield from self.members(path, fields)

    def trait(self, path: str, trait: Json) -> Iterator[str]:
        def is_required(member: Json) -> bool:
            kind, inner = kind_of(member)
            default = {"function": "has_body", "assoc_const": "value", "assoc_type": "type"}[kind]
            return not inner[default]

        members = self.items(trait["items"])
        required = sorted(member["name"] for member in members if is_required(member))
        yield f"{path} requires only the items {required}"
        yield f"{path} requires only the supertraits {self.show(trait['bounds']) or '[]'}"
        yield f"{path} is {'unsafe' if trait['is_unsafe'] else 'safe'} to implement"
        if trait["is_dyn_compatible"]:
            yield f"{path} is dyn compatible"
        yield from self.members(path, members)
        for block in self.items(trait["implementations"]):
            yield from self.implementation(path, block["inner"]["impl"])

    def implementation(self, path: str, block: Json) -> Iterator[str]:
        if block["blanket_impl"] or block["is_negative"]:
            return
        members, generics = self.items(block["items"]), self.show(block["generics"])
        if not block["trait"]:
            # A block that is generic over lifetimes alone applies to every use of the type.
            is_general = all("lifetime" in one["kind"] for one in block["generics"]["params"])
            where = "" if is_general else f" in impl{generics} {self.show(block['for'])}"
            yield from (fact + where for fact in self.members(path, members))
        elif not (trait := self.show(block["trait"])).endswith(UNSTABLE_TRAITS):
            head = f"impl {trait} for {self.show(block['for'])} {generics}".strip()
            yield head
            yield from self.members(head, [one for one in members if "assoc_type" in one["inner"]])


if __name__ == "__main__":
    crate = Crate(sys.argv[2], Crate(sys.argv[1]))
    for path, item in crate.public.items():
        print(*crate.facts(path, item), sep="\n")
