"""Finds rows that speak of a picture which the job could not show to the model."""

import re
from typing import Any

from airflow_agentrft.datasets.schema import Doubt, Row

FIELDS = frozenset({"image", "images"})
PLACEHOLDER = "<image>"
_BLOCK_TYPES = ("image", "image_url", "input_image")
_REACHABLE = re.compile(r"s3://|https?://|data:|[A-Za-z0-9+/]{64}")  # The last is the picture itself, in base64.
_FILE_NAME = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?)$", re.IGNORECASE)
_LOCAL = "is a path on another machine, so the model would see no picture. Use an S3 URI"
_ABSENT = "holds no picture, so the model would answer without seeing one"


def attached(row: Row) -> list[Any]:
    """The pictures that stand beside a row's messages. A lone `image` may also name a container's image."""
    if images := row.get("images"):
        return images if isinstance(images, list) else [images]
    image = row.get("image")
    return [image] if image and (not isinstance(image, str) or _FILE_NAME.search(image) or _is_there(image)) else []


def row_doubts(row: Row, questions: list[str]) -> list[Doubt]:
    if pictures := attached(row):
        field = "images" if row.get("images") else "image"
        return [] if all(map(_is_there, pictures)) else [Doubt(field, _LOCAL, unfit=True)]
    # Vision datasets put the mark at one end of the question. Elsewhere it may be the SVG element of that name.
    ends = (text.strip() for text in questions)
    unfit = any(text.startswith(PLACEHOLDER) or text.endswith(PLACEHOLDER) for text in ends)
    marked = any(PLACEHOLDER in text for text in questions)
    return [Doubt("", f"a question has the mark {PLACEHOLDER}, but the row {_ABSENT}", unfit)] if marked else []


def block_doubts(block: Row, at: str, row: Row) -> list[Doubt]:
    if block.get("type") not in _BLOCK_TYPES and block.get("image") is None:
        return []
    if (place := _place(block)) is None:
        return [] if attached(row) else [Doubt(at, _ABSENT, unfit=True)]
    return [] if _is_there(place) else [Doubt(at, _LOCAL, unfit=True)]


def _is_there(picture: object) -> bool:
    return bool(_REACHABLE.match(_place(picture) or ""))


def _place(picture: object) -> str | None:
    """The address or the bytes, under whichever names OpenAI, Hugging Face, Anthropic or Nova nest them."""
    if isinstance(picture, dict):
        names = ("image", "image_url", "source", "s3Location", "bytes", "data", "uri", "url", "path")
        return next(filter(None, (_place(picture.get(name)) for name in names)), None)
    return picture if isinstance(picture, str) and picture else None
