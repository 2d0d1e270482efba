"""Text that came from a file name, which may be in any encoding."""


def escape_undecodable(text: str) -> str:
    r"""Replace each byte that is not valid UTF-8 by its escape, such as \xe9, so that `text` can be encoded."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
