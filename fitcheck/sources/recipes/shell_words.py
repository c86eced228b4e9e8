"""A shell's variables, and the words that it makes of them."""

import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tree_sitter import Node

from fitcheck.sources.recipes.source import UNKNOWN
from fitcheck.spec.errors import FitcheckError

_BREAK = "\0"
"""Marks where the shell would end one word and start the next."""
_LONGEST_VALUE = 100_000
_EXPANSIONS = ("simple_expansion", "expansion")
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
}
_ORDERINGS = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-lt": operator.lt,
    "-le": operator.le,
    "-gt": operator.gt,
    "-ge": operator.ge,
}


def text_of(node: Node | None) -> str:
    return node.text.decode() if node is not None and node.text else ""


class Variables:
    def __init__(self, script: Path) -> None:
        self.script = script
        self.values: dict[str, list[str]] = {}
        """Each variable as an array. An empty one is unset."""
        self.arguments: list[str] = []

    @contextmanager
    def given(self, arguments: list[str]) -> Iterator[None]:
        before, self.arguments = self.arguments, arguments
        yield
        self.arguments = before

    def look_up(self, name: str) -> list[str]:
        if name in ("@", "*"):
            return self.arguments
        if name.isdecimal():
            return [str(self.script), *self.arguments][int(name) : int(name) + 1]
        if name in self.values:
            return self.values[name]
        return [os.environ[name]] if name in os.environ else []

    def assign(self, node: Node) -> None:
        name, value = text_of(node.child_by_field_name("name")), node.child_by_field_name("value")
        old = self.look_up(name) if any(child.type == "+=" for child in node.children) else []
        if value is not None and value.type == "array":
            self.values[name] = old + self.words(value.named_children)
        else:
            self.values[name] = ["".join(old) + (self.text(value) if value is not None else "")]
        if sum(len(item) + 1 for item in self.values[name]) > _LONGEST_VALUE:
            raise FitcheckError(f"{self.script}: {name} grows past {_LONGEST_VALUE:,} characters, the limit. Cut it.")

    def words(self, nodes: Iterable[Node]) -> list[str]:
        words = []
        for node in nodes:
            expanded = self._expand(node, split=True)
            if expanded or text_of(node) in ('""', "''"):
                words += [word for word in expanded.split(_BREAK) if word] or [""]
        return words

    def text(self, node: Node) -> str:
        return self._expand(node, split=False).replace(_BREAK, " ")

    def unset_among(self, nodes: Iterable[Node]) -> list[str]:
        """The variables that stand alone as a word and have no value. The script's own arguments may be left out."""
        alone = [
            node.named_children[0] if node.type == "string" and node.named_child_count == 1 else node for node in nodes
        ]
        names = [re.fullmatch(r"\$\{?([A-Za-z_]\w*)\}?", text_of(node)) for node in alone if node.type in _EXPANSIONS]
        return [name[1] for name in names if name and name[1] not in self.values and not self.look_up(name[1])]

    def emptied_flags(self, nodes: list[Node]) -> dict[str, str]:
        """Each flag that is followed by a variable with nothing in it, and that variable."""
        line = " ".join(text_of(node) for node in nodes)
        found = re.findall(r'--([\w-]+)[= ]"?\$\{?(\w+)\}?"?(?= |$)', line)
        return {flag: f"${name}" for flag, name in found if not any(self.look_up(name))}

    def here_document(self, redirect: Node) -> str:
        parts = {child.type: child for child in redirect.children}
        body = parts.get("heredoc_body")
        if body is None:
            return ""
        indent = " " * body.start_point.column  # The parser starts the body at its first word.
        quoted = text_of(parts["heredoc_start"])[0] in "'\"\\"
        return indent + (text_of(body) if quoted else self._quoted(body, 0).replace(_BREAK, " "))

    def test(self, node: Node) -> bool | None:
        """Whether a condition holds, or None where only running the script would tell."""
        if node.type != "test_command" or node.named_child_count != 1:
            return None
        parts = node.named_children[0].children
        if any(part.type.endswith("_expression") for part in parts):
            return None
        words = [self.text(part) for part in parts]
        if any(UNKNOWN in word for word in words):
            return None
        match words:
            case ["-z" | "-n" as kind, value]:
                return bool(value) == (kind == "-n")
            case [left, "=" | "==" | "!=" as kind, right] if "*" not in right:
                return (left == right) == (kind != "!=")
            case [left, kind, right] if kind in _ORDERINGS and left.isdecimal() and right.isdecimal():
                return bool(_ORDERINGS[kind](float(left), float(right)))
        return None

    def _expand(self, node: Node, split: bool) -> str:
        match node.type:
            case "concatenation" | "command_name":
                return "".join(self._expand(child, split) for child in node.children)
            case "string":
                return self._quoted(node, 1)
            case "raw_string":
                return text_of(node)[1:-1]
            case "simple_expansion" | "expansion":
                value = self._parameter(node)
                return re.sub(r"\s+", _BREAK, value) if split else value
            case "arithmetic_expansion":
                number = self._number(node.named_children[0]) if node.named_child_count == 1 else None
                return UNKNOWN if number is None else str(number)
            case "command_substitution" | "process_substitution":
                return UNKNOWN
            case "comment" | "variable_assignment":
                return ""
        return re.sub(r"\\(.)", r"\1", text_of(node).replace("\\\n", ""))

    def _quoted(self, node: Node, quotes: int) -> str:
        """A double-quoted string or a here-document, without the `quotes` characters at each end."""

        def literal(raw: bytes) -> str:
            return re.sub(r'\\([$"`\\])', r"\1", raw.decode().replace("\\\n", ""))

        source, position, pieces = node.text or b"", quotes, []
        for child in node.named_children:
            if child.type not in ("string_content", "heredoc_content"):
                # The parser counts the white space before an expansion as a part of it.
                start = child.end_byte - node.start_byte - len((child.text or b"").lstrip())
                pieces += [literal(source[position:start]), self._expand(child, split=False)]
                position = child.end_byte - node.start_byte
        return "".join([*pieces, literal(source[position : len(source) - quotes])])

    def _parameter(self, node: Node) -> str:
        found = re.fullmatch(r"\$\{?(#?)(\w+|[@*])(?:\[([@*]|\d+)\])?(:?[-=+?]|\}?$).*", text_of(node).strip(), re.S)
        if found is None:
            return UNKNOWN
        counts, name, index, modifier = found.groups()
        values = self.look_up(name)
        if counts:
            return str(len(values)) if index and UNKNOWN not in values else UNKNOWN
        if index and index.isdecimal():
            values = values[int(index) : int(index) + 1]
        value = _BREAK.join(values)
        is_set = bool(value) if modifier.startswith(":") else bool(values)
        other = "".join(self.text(child) for child in node.named_children[1:])
        if modifier.endswith("+"):
            return other if is_set else ""
        if is_set or not modifier.endswith(("-", "=")):
            return value
        if modifier.endswith("="):
            self.values[name] = [other]
        return other

    def _number(self, node: Node) -> int | None:
        if node.type == "parenthesized_expression":
            return self._number(node.named_children[0])
        if node.type == "binary_expression":
            left, right = self._number(node.children[0]), self._number(node.children[-1])
            symbol = node.children[1].type
            if left is None or right is None or symbol not in _ARITHMETIC or (right == 0 and symbol in "/%"):
                return None
            return _ARITHMETIC[symbol](left, right)
        value = self.text(node)
        if value.isidentifier():
            value = "".join(self.look_up(value))
        return int(value) if re.fullmatch(r"-?\d{1,18}", value) else None
