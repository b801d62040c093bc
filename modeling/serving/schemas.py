"""What the call formats need to know of a JSON schema. Its validity is llguidance's to judge."""

import re
from collections.abc import Callable
from urllib.parse import unquote

from .limits import Json

ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")
_COMBINATORS = {"allOf", "anyOf", "oneOf", "$ref"}


def json_type(value: Json) -> str:
    names = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def resolve(reference: Json, root: Json) -> Json:
    """The part of `root` that a `$ref` points at, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(root, list):
            root = root[int(step)] if re.fullmatch("[0-9]{1,9}", step) and int(step) < len(root) else None
        else:
            root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root


def alternatives(schema: Json, root: Json, exact: bool = False) -> list[dict[str, Json]]:
    """The schemas of which a value matches one, with references followed and at most one type in each.

    With `exact`, a schema that says more than its alternatives do is left whole.
    """
    found, seen, unvisited = list[dict[str, Json]](), set(), [schema]
    while unvisited:
        node = unvisited.pop()
        if not isinstance(node, dict):
            found.append({"not": {}} if node is False else {})
        elif id(node) not in seen:
            seen.add(id(node))
            keys = node.keys() - ANNOTATIONS
            combinator = min(keys & _COMBINATORS, default=None)
            if combinator and (keys in ({"$ref"}, {"anyOf"}) if exact else "type" not in keys):
                inner = [resolve(node["$ref"], root)] if combinator == "$ref" else node[combinator]
                unvisited += inner if isinstance(inner, list) else [None]
            elif isinstance(node.get("type"), list):
                found += [{**node, "type": name} for name in node["type"]]
            else:
                found.append(node)
    return found


def listed_values(schema: dict[str, Json]) -> list[Json] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types_of(schema: Json, root: Json) -> set[str]:
    """The types that a value may have. It is empty if the schema does not say."""
    types: set[str] = set()
    for option in alternatives(schema, root):
        values = listed_values(option)
        if values is not None:
            types.update(map(json_type, values))
        elif isinstance(option.get("type"), str):
            types.update([option["type"], *["null"] * (option.get("nullable") is True)])
        else:
            return set()
    return types


def is_plain(schema: dict[str, Json], kind: str) -> bool:
    """Whether it takes every value of that type."""
    return schema.get("type") == kind and schema.keys() - ANNOTATIONS == {"type"}


def rewritten(schema: Json, change: Callable[[dict[str, Json]], dict[str, Json]]) -> Json:
    """A copy in which `change` was applied to the schema and to each schema within it."""
    if isinstance(schema, list):
        return [rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {}
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: rewritten(item, change) for name, item in value.items()}
        else:
            copy[key] = value if key in _DATA else rewritten(value, change)
    return change(copy)


def standalone(part: Json, root: Json) -> Json:
    """A part of `root` as a schema of its own, which carries whatever its references point at."""
    names: dict[str, str] = {}
    unvisited: list[str] = []

    def repoint(node: dict[str, Json]) -> dict[str, Json]:
        node.pop("$defs", None), node.pop("definitions", None)
        if resolve(reference := node.get("$ref"), root) is not None:
            if reference not in names:
                names[str(reference)] = str(len(names))
                unvisited.append(str(reference))
            node["$ref"] = f"#/$defs/{names[str(reference)]}"
        return node

    schema, definitions = rewritten(part, repoint), {}
    while unvisited:
        reference = unvisited.pop()
        definitions[names[reference]] = rewritten(resolve(reference, root), repoint)
    return {**schema, "$defs": definitions} if definitions and isinstance(schema, dict) else schema


def closed(schema: Json) -> Json:
    """Objects that list their properties get no others, unless they ask for them. A model would invent keys for ever.

    A schema that composes one object from several is left as it is, since each part would then refuse the others' keys.
    """
    composes = False

    def close(node: dict[str, Json]) -> dict[str, Json]:
        nonlocal composes
        properties, required = node.get("properties"), node.get("required", [])
        combinators = node.keys() & _COMBINATORS
        composes |= "allOf" in node or len(combinators) + bool(node.keys() & {"properties", "required"}) > 1
        if properties and isinstance(properties, dict) and isinstance(required, list) and "minProperties" not in node:
            if all(isinstance(name, str) and name in properties for name in required):
                node.setdefault("additionalProperties", False)
        return node

    narrower = rewritten(schema, close)
    return schema if composes else narrower
