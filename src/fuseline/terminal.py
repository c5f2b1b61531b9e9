"""Names from users' files and models, made safe to print."""


def printable(text: str) -> str:
    """Spells out control characters, with which a name could command the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
