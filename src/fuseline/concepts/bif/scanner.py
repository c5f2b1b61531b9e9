"""The words, lists and numbers of a BIF file, each with its place."""

import re
from typing import NamedTuple, NoReturn

BLANK = re.compile(r"(?:\s+|//[^\n]*|/\*.*?\*/)*", re.DOTALL)
WORD = re.compile(r'(?:(?!//|/\*)[^\s{}(),;|"])+')
TOKEN = re.compile(rf'"[^"\n]*"|[{{}}(),;|]|{WORD.pattern}')
PROPERTY = re.compile(r'(?:"[^"]*"|[^;"])*;')
NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)


class Token(NamedTuple):
    text: str
    start: int

    @property
    def name(self) -> str:
        return self.text[1:-1] if self.text.startswith('"') else self.text

    @property
    def shown(self) -> str:
        return repr(self.text) if self.text else "the end of the file"


class Scanner:
    def __init__(self, text: str, source: str) -> None:
        self.text, self.source, self.position = text, source, 0

    def fail(self, at: Token, problem: object) -> NoReturn:
        line = self.text.count("\n", 0, min(at.start, len(self.text.rstrip()))) + 1
        raise ValueError(f"{self.source}, line {line}: {problem}") from None

    def peek(self) -> Token:
        """The next token, which is empty at the end."""
        blank = BLANK.match(self.text, self.position)
        start = blank.end() if blank else self.position
        found = TOKEN.match(self.text, start)
        if found is None and start < len(self.text):
            self.fail(Token("", start), "this comment or quotation is never closed")
        return Token(found[0] if found else "", start)

    def take(self) -> Token:
        token = self.peek()
        self.position = token.start + len(token.text)
        return token

    def expect(self, *choices: str) -> Token:
        """One of these keywords or marks, in lower case."""
        token = self.take()
        if token.text.lower() not in choices:
            self.fail(token, f"expected {' or '.join(map(repr, choices))}, found {token.shown}")
        return Token(token.text.lower(), token.start)

    def statement(self, *choices: str) -> Token:
        """As `expect`, after any properties, which are free text, and stray semicolons."""
        while (token := self.peek()).text.lower() in ("property", ";"):
            if self.take().text != ";":
                found = PROPERTY.match(self.text, self.position)
                if found is None:
                    self.fail(token, "this property has no closing ';'")
                self.position = found.end()
        return self.expect(*choices)

    def until(self, *ends: str) -> list[Token]:
        """The tokens before one of these marks. Names may hold matching parentheses."""
        tokens, depth = list[Token](), 0
        while (token := self.peek()).text not in ends or depth:
            depth += (token.text == "(") - (token.text == ")")
            if token.text in ("", "{", "}", ";") or depth < 0:
                self.fail(tokens[-1] if tokens else token, f"expected {ends[0]!r} before {token.shown}")
            tokens.append(self.take())
        return tokens

    def names(self, end: str, count: int) -> list[Token]:
        """A list and its closing mark. Commas part it; so do spaces, if there are none and `count` is not one."""
        tokens = self.until(end)
        self.take()
        return split(tokens, by_spaces=count != 1)

    def numbers(self) -> list[float]:
        """A list and its semicolon."""
        values = []
        while (token := self.take()).text != ";":
            if NUMBER.fullmatch(token.text):
                values.append(float(token.text))
            elif token.text != ",":
                self.fail(token, f"expected a probability, or a ';' after the last one, but found {token.shown}")
        return values


def split(tokens: list[Token], by_spaces: bool) -> list[Token]:
    by_spaces = by_spaces and all(token.text != "," for token in tokens)
    items: list[Token] = []
    end = None
    for token in tokens:
        if token.text == ",":
            end = None
            continue
        if end is None or (by_spaces and (token.start > end or token.text.startswith('"'))):
            items.append(token)
        else:
            items[-1] = Token(items[-1].text + " " * (token.start > end) + token.text, items[-1].start)
        end = token.start + len(token.text)
    return items
