"""How long a row is."""

#: A rule of thumb. Counting bytes, not characters, keeps it near the mark for scripts that take more tokens.
BYTES_PER_TOKEN = 4


def utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "replace"))


def sequence_tokens(size: int, characters: int, spare: int) -> int:
    """About how long the model's sequence is, for texts of `size` bytes. The chat template adds its own tokens."""
    return -(-(size - size * spare // characters if spare else size) // BYTES_PER_TOKEN)
