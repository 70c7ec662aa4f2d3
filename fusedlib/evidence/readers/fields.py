"""Fields of JSON that may be missing, or of any type."""

from typing import Any

from fusedlib.errors import InputError
from fusedlib.evidence.readers import values
from fusedlib.evidence.readers.names import Name


def get(value: Any, *path: str | int) -> object:
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def text_at(value: object, *path: str | int) -> str:
    found = get(value, *path)
    return found if isinstance(found, str) else ""


def as_number(value: object, name: Name) -> values.Number | None:
    """The field as a value of this metric, or None where the tool left it out."""
    text = str(value).strip() if isinstance(value, int | float | str | None) else "?"
    if values.is_missing(text):
        return None
    if not values.is_number(text) or ("," in text and "." not in text):
        raise InputError(f"{name.key} is not a number")
    return values.number(text, name)


def field_number(value: object, key: str) -> float | None:
    number = as_number(value, Name(key))
    return None if number is None else number.value
