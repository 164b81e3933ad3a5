"""A value that fits a JSON schema, in place of vLLM's grammars. Patterns and formats are not followed."""

import math
from typing import Any

_DEEPEST = 16
_LONGEST = 256


def example(schema: Any, root: Any = None, depth: int = 0) -> Any:
    if not isinstance(schema, dict) or depth > _DEEPEST:
        return None
    root = root or schema

    def inner(part: Any) -> Any:
        return example(part, root, depth + 1)

    if "$ref" in schema:
        return inner(_resolve(schema["$ref"], root))
    if "const" in schema:
        return schema["const"]
    if schema.get("enum"):
        return schema["enum"][0]
    if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return None if {"type": "null"} in options else inner(options[0])
    kind = schema.get("type", "object")
    match kind[0] if isinstance(kind, list) else kind:
        case "object":
            properties = schema.get("properties") or {}
            return {name: inner(properties.get(name)) for name in schema.get("required") or []}
        case "array":
            return [inner(schema.get("items")) for _ in range(min(schema.get("minItems", 0), _LONGEST))]
        case "string":
            return "simulated".ljust(min(schema.get("minLength", 0), _LONGEST), ".")[
                : schema.get("maxLength")
            ]
        case "integer" | "number":
            least = schema.get("minimum", schema.get("exclusiveMinimum", 0) + 1)
            return min(math.ceil(least), schema.get("maximum", math.inf))
        case "boolean":
            return True
        case "null":
            return None
    raise ValueError(f"Invalid type: {kind}")


def _resolve(reference: str, root: Any) -> Any:
    for key in reference.split("/")[1:]:
        root = root[key]
    return root
