"""Decodes the base64 that clients and frameworks send in place of a file."""

import base64


def decode_base64_or_data_url(encoded: str) -> bytes:
    """Decode bare base64, or the payload of a base64 data URL. Whitespace is ignored.

    Raises:
        ValueError: The payload is not valid base64.
    """
    payload = encoded
    if encoded.startswith("data:"):
        payload = encoded.partition(";base64,")[2]
    return base64.b64decode("".join(payload.split()), validate=True)
