#!/usr/bin/env python3
"""Lists what a program written against one version of a crate would lose in another.

Reads rustdoc's JSON. A signature must stay as it is, though its bounds may loosen.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Json = Any

# No stable program can name the first three, and none can call `Drop`, which may move to a field.
IGNORED_TRAITS = {"Freeze", "UnsafeUnpin", "StructuralPartialEq", "Drop"}
# Each is implemented for exactly the bounds that it took the place of, to give a better message.
ALIAS_TRAITS = {"herdless::BorrowedKey"}


@dataclass
class Contract:
    """What one public item asks of its users, and what it gives them."""

    shape: Json = None
    """Must stay the same."""
    needs: set[str] = field(default_factory=set)
    """May only shrink."""
    offers: set[str] = field(default_factory=set)
    """May only grow."""


class Crate:
    def __init__(self, path: Path) -> None:
        self.doc = json.loads(path.read_text())
        self.contracts = dict(self.module(self.item(self.doc["root"]), ""))

    def item(self, number: int) -> Json:
        return self.doc["index"].get(str(number))

    def items(self, numbers: list[int | None]) -> list[Json]:
        return [item for number in numbers if number is not None and (item := self.item(number))]

    def name(self, path: Json) -> str:
        """The crate and the item, without the private modules between them."""
        known = self.doc["paths"].get(str(path["id"]))
        return f"{known['path'][0]}::{known['path'][-1]}" if known else path["path"]

    def text(self, node: Json) -> str:
        """A type or a bound, in a form that does not depend on rustdoc's numbering."""
        if isinstance(node, list):
            return ", ".join(map(self.text, node))
        if not isinstance(node, dict):
            return str(node)
        if "id" in node and "path" in node:
            return self.name(node) + (f"<{self.text(node['args'])}>" if node["args"] else "")
        parts = {key: self.text(value) for key, value in node.items() if value and value != "none"}
        wrappers = {"resolved_path", "generic", "primitive", "type", "args", "angle_bracketed"}
        bare = wrappers | {"trait_bound", "trait"}
        return " ".join(part if key in bare else f"{key}({part})" for key, part in parts.items())

    def generic(self, shape: Json, *scopes: Json) -> Contract:
        """A contract with the bounds of an item, and of the `impl` around it."""
        contract = Contract(shape)
        for generics in scopes:
            bounded = [
                (param["name"], kind["bounds"])
                for param in generics["params"]
                if (kind := param["kind"].get("type")) and not kind["is_synthetic"]
            ]
            for predicate in generics["where_predicates"]:
                if bound := predicate.get("bound_predicate"):
                    bounded.append((self.text(bound["type"]), bound["bounds"]))
                else:
                    contract.needs.add(self.text(predicate))
            for subject, bounds in bounded:
                for bound in bounds:
                    relaxes = bound.get("trait_bound", {}).get("modifier") == "maybe"
                    side = contract.offers if relaxes else contract.needs
                    side.add(f"{subject}: {self.text(bound)}")
        return contract

    def parameters(self, generics: Json) -> list[str]:
        """What a turbofish has to name."""
        kinds = ((param["name"], param["kind"].get("type")) for param in generics["params"])
        return [
            f"{name} = {self.text(kind['default'])}" if kind["default"] else name
            for name, kind in kinds
            if kind and not kind["is_synthetic"]
        ]

    def function(self, function: Json, *outer: Json) -> Contract:
        signature, header = function["sig"], function["header"]
        output, is_async = signature["output"], header["is_async"]
        # To a caller, `async fn` and `fn -> impl Future` are the same.
        match output:
            case {"impl_trait": [{"trait_bound": {"trait": future}}]} if not is_async:
                if self.name(future) == "core::Future":
                    [constraint] = future["args"]["angle_bracketed"]["constraints"]
                    output, is_async = constraint["binding"]["equality"]["type"], True
        # The bounds of an `impl Trait` argument may loosen like any other's.
        inputs = [kind for _, kind in signature["inputs"]]
        bounds = [kind.get("impl_trait", []) for kind in inputs]
        shape = {
            "parameters": self.parameters(function["generics"]),
            "inputs": ["impl" if "impl_trait" in kind else self.text(kind) for kind in inputs],
            "output": self.text(output or {"tuple": []}),
            "async": is_async,
        }
        contract = self.generic(shape, function["generics"], *outer)
        for place, own in enumerate(bounds):
            contract.needs |= {f"argument {place}: {self.text(bound)}" for bound in own}
        if header["is_const"]:
            contract.offers.add("const")
        if header["is_unsafe"]:
            contract.needs.add("unsafe")
        return contract

    def module(self, module: Json, prefix: str) -> Iterator[tuple[str, Contract]]:
        for item in self.items(module["inner"]["module"]["items"]):
            name = item["name"]
            if name == "manual":
                continue  # It exists only in the rustdoc, so no program can name it.
            if export := item["inner"].get("use"):
                name, item = export["name"], self.item(export["id"])
                if item is None:
                    yield prefix + name, Contract(export["source"])
                    continue
                if export["is_glob"]:
                    yield from self.module(item, prefix)
                    continue
            yield from self.describe(item, prefix + name)

    def describe(self, item: Json, path: str, *outer: Json) -> Iterator[tuple[str, Contract]]:
        [(kind, inner)] = item["inner"].items()
        if kind == "module":
            yield path, Contract(kind)
            yield from self.module(item, f"{path}::")
        elif kind == "function":
            yield path, self.function(inner, *outer)
        elif kind == "trait":
            yield from self.trait(inner, path)
        elif kind in ("struct", "enum", "variant"):
            yield from self.data(item, kind, inner, path)
        else:
            yield path, Contract(self.text(inner if kind == "struct_field" else inner.get("type")))

    def trait(self, trait: Json, path: str) -> Iterator[tuple[str, Contract]]:
        shape = ["trait", self.parameters(trait["generics"]), self.text(trait["bounds"])]
        contract = self.generic(shape, trait["generics"])
        if trait["is_dyn_compatible"]:
            contract.offers.add("dyn")
        for member in self.items(trait["items"]):
            [inner] = member["inner"].values()
            if not inner.get("has_body"):
                contract.needs.add(f"implement {member['name']}")
            yield from self.describe(member, f"{path}::{member['name']}")
        yield path, contract

    def data(self, item: Json, kind: str, inner: Json, path: str) -> Iterator[tuple[str, Contract]]:
        """A struct, an enum or one variant."""
        is_open = "non_exhaustive" in item["attrs"]
        match inner.get("kind", inner):
            case {"variants": numbers}:
                pass
            case {"tuple": numbers}:
                is_open |= None in numbers
            case {"plain": fields} | {"struct": fields}:
                numbers = fields["fields"]
                is_open |= fields["has_stripped_fields"]
            case _:
                numbers = []
        members = self.items(numbers)
        generics = inner.get("generics", {"params": [], "where_predicates": []})
        contract = self.generic([kind, self.parameters(generics)], generics)
        if not is_open:
            contract.offers.add(f"exactly {sorted(member['name'] for member in members)}")
        yield path, contract
        for member in members:
            yield from self.describe(member, f"{path}::{member['name']}")
        for block in self.items(inner.get("impls", [])):
            yield from self.impl(block["inner"]["impl"], path)

    def impl(self, block: Json, path: str) -> Iterator[tuple[str, Contract]]:
        trait, target = block["trait"], self.text(block["for"])
        if trait is None:
            for member in self.items(block["items"]):
                name = f"{path}::{member['name']}"
                for name, contract in self.describe(member, name, block["generics"]):
                    contract.shape = [target, contract.shape]
                    yield name, contract
        elif not (block["blanket_impl"] or block["is_negative"]):
            if self.name(trait).rpartition("::")[2] not in IGNORED_TRAITS:
                members = (member["inner"] for member in self.items(block["items"]))
                types = [self.text(inner["assoc_type"]) for inner in members if "assoc_type" in inner]
                yield f"{path}: {self.text(trait)} for {target}", self.generic(types, block["generics"])


def breaks(old: Crate, new: Crate) -> Iterator[str]:
    for path, before in sorted(old.contracts.items()):
        after = new.contracts.get(path)
        if after is None:
            yield f"{path} is gone"
        elif after.shape != before.shape:
            yield f"{path} was {before.shape}, and is {after.shape}"
        else:
            for need in sorted(after.needs - before.needs):
                if not any(alias in need for alias in ALIAS_TRAITS):
                    yield f"{path} now needs {need}"
            lost = sorted(before.offers - after.offers)
            yield from (f"{path} no longer offers {offer}" for offer in lost)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    arguments = parser.parse_args()
    old = Crate(arguments.old)
    found = list(breaks(old, Crate(arguments.new)))
    for line in found:
        print(line)
    print(f"{len(old.contracts)} items compared, {len(found)} breaks", file=sys.stderr)
    return 1 if found or not old.contracts else 0


if __name__ == "__main__":
    sys.exit(main())
