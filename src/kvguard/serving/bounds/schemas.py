"""Checks of grammars and tool schemas that run where requests arrive, and so must be quick."""

import functools

import jsonschema_rs

MAX_GRAMMAR_CHARACTERS = 2**20


def schema_fault(schema: object) -> str | None:
    """Say why this is not a JSON Schema of draft 2020-12, if it is not. Its patterns are not compiled."""
    try:
        _metaschema().validate(schema)
    except jsonschema_rs.ValidationError as error:
        return f"{error.message[:300]}, at /{'/'.join(map(str, error.instance_path))[:300]}"
    except ValueError:
        return "it is nested too deeply, or holds a value that is not JSON"
    return None


@functools.cache
def _metaschema() -> jsonschema_rs.Draft202012Validator:
    # The package holds this document, and fetches nothing.
    return jsonschema_rs.Draft202012Validator({"$ref": "https://json-schema.org/draft/2020-12/schema"})
