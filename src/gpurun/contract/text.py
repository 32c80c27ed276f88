"""Decodes a text file's bytes, in whichever of the common encodings it was saved."""

from gpurun.contract.errors import InputError

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def decode_text(content: bytes, encoding: str | None = None) -> tuple[str, str | None]:
    """Returns the text and the encoding that was detected, such as "utf_8" or "cp1252".

    A given `encoding` is used unless the content has a byte-order mark. None is then returned as
    the detected one, and errors are those of `bytes.decode`.
    """
    import charset_normalizer

    # The threshold admits every reading that is not mostly control characters.
    readings = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=2, preemptive_behaviour=False
    )
    # They come best first, but the library ranks UTF-8 that is full of symbols too low.
    best = min(readings, key=lambda reading: reading.encoding != "utf_8", default=None)
    has_mark = best is not None and best.bom
    if encoding and not has_mark:
        return content.decode(encoding), None
    if best is None:
        raise InputError("this is not text in a known encoding. Save it as UTF-8.")
    return str(best), best.encoding
