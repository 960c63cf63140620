"""An engine's values as the facts of an identity."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping

_CONFIG_NOISE = frozenset({"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"})


def plain(value: object) -> object:
    """Make a value fit for CBOR, in the same way in every process."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items() if key not in _CONFIG_NOISE}
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, Iterable) and not isinstance(value, type):
        return [plain(each) for each in value]
    return str(value).removeprefix("torch.")
