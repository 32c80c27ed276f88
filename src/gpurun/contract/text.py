"""Decodes a text file's bytes, in whichever of the common encodings it was saved."""

from collections.abc import Sequence

from gpurun.contract.errors import InputError

_UNICODE = ("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32")
_WESTERN = "cp1252"
_CODE_PAGES = (_WESTERN, "cp1251", "cp932", "cp949", "gb18030")
# The library counts accents as chaos, so it puts many a French or Finnish table this far behind.
_CHAOS_OF_A_TIE = 0.4
_SAMPLE_BYTES = 2**16
_ASCII = bytes(range(128))


def decode_text(
    content: bytes, encoding: str | None = None, code_pages: Sequence[str] | None = None
) -> tuple[str, str | None]:
    """Returns the text and the encoding that was detected, such as "utf_8" or "cp1252".

    A given `encoding` is used unless the content has a byte-order mark. None is then returned as
    the detected one, and errors are those of `bytes.decode`. `code_pages` are the encodings to
    consider beside Unicode's, by default the Western, Cyrillic, Japanese, Korean and Chinese one.
    """
    import charset_normalizer

    readings = charset_normalizer.from_bytes(
        content,
        cp_isolation=[*_UNICODE, *(code_pages or _CODE_PAGES)],
        # A short text in a code page may pass for one line of Chinese in UTF-16.
        cp_exclusion=None if b"\0" in content else ["utf_16_le", "utf_16_be"],
        # A table's only words are often in its header, and the numbers below would drown them.
        steps=1,
        chunk_size=len(content[:_SAMPLE_BYTES].rstrip(_ASCII)) + 128,
        # This admits every reading that is not mostly control characters.
        threshold=2,
        preemptive_behaviour=False,
    )
    best = readings.best()
    if encoding and not (best and best.bom):
        return content.decode(encoding), None
    if best is None:
        raise InputError("this is not text in a known encoding. Save it as UTF-8.")
    # The library ranks UTF-8 that is full of symbols too low.
    for reading in readings:
        if reading.encoding == "utf_8":
            return str(reading), reading.encoding
    for reading in readings:
        is_tied = reading.chaos <= best.chaos + _CHAOS_OF_A_TIE and not best.bom
        if is_tied and _WESTERN in reading.could_be_from_charset:
            return str(reading), _WESTERN
    return str(best), best.encoding
