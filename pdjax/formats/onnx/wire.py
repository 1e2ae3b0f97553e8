"""Counting the fields of a protobuf before it is parsed.

Two bytes in a file can become a message of hundreds in memory, and protobuf sets no limit.
"""

from typing import Any

from pdjax.formats.limits import MAX_NESTING, require_within

MAX_FIELDS = 2**20  # An array's values are one field.
_NUMBER, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.


def require_few_fields(data: bytes, descriptor: Any) -> None:
    """`data` is a message of the type that `descriptor` describes."""
    position, count, opened = 0, 0, [(descriptor, len(data))]

    def number() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            byte, position = data[position], position + 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number in it does not end")

    while position < len(data):
        while position >= opened[-1][1]:
            opened.pop()
        tag, wire_type = divmod(number(), 8)
        skipped = number() if wire_type in (_NUMBER, _SIZED) else _FIXED_BYTES[wire_type]
        field = opened[-1][0].fields_by_number.get(tag)
        if wire_type == _SIZED and field and field.message_type:
            opened.append((field.message_type, position + skipped))
            require_within("levels of nesting", len(opened), MAX_NESTING)
        elif wire_type != _NUMBER:
            position += skipped
        require_within("fields", count := count + 1, MAX_FIELDS)
