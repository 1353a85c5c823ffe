"""An image's key: a hash of its file. Keys are stored in runs' folders, and must never change."""

import hashlib

# Two token ids hold a key. Among a million images, two share one with a chance of 2 in a million.
KEY_BITS = 58
KEY_DIGITS = 15


def image_key(content: bytes) -> str:
    return key_of_number(int.from_bytes(hashlib.sha256(content).digest()) % (1 << KEY_BITS))


def key_of_number(number: int) -> str:
    return f"{number:0{KEY_DIGITS}x}"
