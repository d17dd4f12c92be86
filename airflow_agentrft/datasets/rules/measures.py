"""How long a row is."""

from string import ascii_letters

#: A rule of thumb. Counting bytes, not characters, keeps it near the mark for scripts that take more tokens.
BYTES_PER_TOKEN = 4
#: Maps a byte to its kind: "a" for a common small letter, "A" for any other letter, a space, and "." for the rest.
_KINDS = bytes(
    ord("a" if each in "abcdefghiklmnoprstuvwy" else "A" if each in ascii_letters else " " if each == " " else ".")
    for each in map(chr, range(256))
)
#: A chat template puts up to this many tokens around each message.
MESSAGE_TOKENS = 8


def utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "replace"))


def most_tokens(text: bytes) -> int:
    """A bound for any tokenizer. A byte is at most one token, and digits and rare scripts do reach that.

    Only two savings are counted on: a space joins the letter after it, and three common small letters take two tokens.
    """
    kinds = text.translate(_KINDS)
    return len(kinds) - kinds.count(b" a") - kinds.count(b" A") - kinds.count(b"aaa")


def sequence_tokens(size: int, characters: int, spare: int) -> int:
    """About how long the model's sequence is, for texts of `size` bytes. The chat template adds its own tokens."""
    return -(-(size - size * spare // characters if spare else size) // BYTES_PER_TOKEN)
