"""Tells the scheduler which media vLLM has named by their content. Only the front end knows.

A client's `uuid` holds for one engine's lifetime, and must not be stretched to a host and its tiers. The names stay as
vLLM makes them, since routers and encoders know media by them too.
"""

import functools
from collections.abc import Callable
from typing import Any
from uuid import UUID

from PIL import ExifTags, Image

# The header lists the indices of the request's media that are named by content. We set it last, so no client can.
HEADER = "mooncake-conn-content-media"
MAX_REMEMBERED_NAMES = 65536


@functools.lru_cache(maxsize=MAX_REMEMBERED_NAMES)
def _remembered(name: str) -> list[str]:
    """Return a cell for the one object that stands for a name. An equal text from a client is another object."""
    return []


def note_content_names(get_hashes: Callable[..., Any], inputs: Any, *args: Any, **kwargs: Any) -> Any:
    hashes = get_hashes(inputs, *args, **kwargs)
    for modality, names in hashes.items():
        uuids = (inputs.mm_uuid_items or {}).get(modality) or [None] * len(names)
        items = inputs.mm_data_items[modality].get_all_items_for_hash()
        for index, (uuid, item) in enumerate(zip(uuids, items, strict=False)):
            if uuid is None and not _has_own_id(item):
                cell = _remembered(names[index])
                cell.append(names[index])
                del cell[1:]
                names[index] = cell[0]
    return hashes


def _has_own_id(item: Any) -> bool:
    """vLLM hashes only the id of an image that was given one in Python."""
    image = getattr(item, "media", item)
    try:
        return isinstance(image, Image.Image) and isinstance(image.getexif().get(ExifTags.Base.ImageID), UUID)
    except Exception:
        return False  # Its EXIF data are damaged, so vLLM has hashed its content.


def mark_request(process: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    request = process(*args, **kwargs)
    if request.mm_features:
        names = [feature.mm_hash for feature in request.mm_features]
        indices = [index for index, name in enumerate(names) if any(name is each for each in _remembered(name))]
        request.trace_headers = {**(request.trace_headers or {}), HEADER: " ".join(map(str, indices))}
    return request


def content_named(request: Any) -> set[int]:
    return set(map(int, (request.trace_headers or {}).get(HEADER, "").split()))
