"""A shell's variables, and the words that it makes of them."""

import operator
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tree_sitter import Node

from fitcheck.sources.recipes.shell_output import calculate, integer, output_of
from fitcheck.sources.recipes.source import UNKNOWN
from fitcheck.spec.errors import FitcheckError

_BREAK = "\0"
"""Marks where the shell would end one word and start the next."""
_LONGEST_VALUE = 100_000
_EXPANSIONS = ("simple_expansion", "expansion")
_ASSIGNED_IN_ARITHMETIC = re.compile(r"(\w+)\s*(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)|(?:\+\+|--)\s*(\w+)")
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
        self.folder = Path()
        """Where `cd` has led, from where the script starts."""
        self.started, self.current_file = str(script), str(script)
        """$0 and $BASH_SOURCE, which differ in a sourced file."""
        self.any_may_be_set = False
        self._hidden: list[dict[str, list[str]]] = []
        """For each function that is running, the values that its local variables hide."""

    @contextmanager
    def given(self, arguments: list[str]) -> Iterator[None]:
        before, self.arguments = self.arguments, arguments
        yield
        self.arguments = before

    @contextmanager
    def function(self, arguments: list[str]) -> Iterator[None]:
        self._hidden.append({})
        with self.given(arguments):
            yield
        self.values |= self._hidden.pop()

    @contextmanager
    def subshell(self) -> Iterator[None]:
        before = dict(self.values), self.arguments, self.folder, self.started, self.any_may_be_set
        yield
        self.values, self.arguments, self.folder, self.started, self.any_may_be_set = before

    def make_local(self, name: str) -> bool:
        """Whether the variable has only now become local to a function."""
        if not self._hidden or name in self._hidden[-1]:
            return False
        self._hidden[-1][name] = self.look_up(name)
        return True

    def forget(self, names: Iterable[str]) -> None:
        self.values |= {name: [UNKNOWN] for name in names}

    def forget_all(self) -> None:
        """After a command that sets variables whose names only running it would tell."""
        self.forget(list(self.values))
        self.any_may_be_set = True

    def forget_assigned_in(self, arithmetic: str) -> None:
        self.forget(before or after for before, after in _ASSIGNED_IN_ARITHMETIC.findall(arithmetic))

    def change_folder(self, arguments: list[str]) -> None:
        operands = [word for word in arguments if not word.startswith("-")]
        self.folder /= operands[0] if operands else UNKNOWN

    def look_up(self, name: str) -> list[str]:
        if name in ("@", "*"):
            return self.arguments
        if name.isdecimal():
            return [self.started, *self.arguments][int(name) : int(name) + 1]
        if name == "BASH_SOURCE":
            return [self.current_file]
        if name == "PWD":
            return [output_of(["pwd"], self.folder)]
        if name in self.values:
            return self.values[name]
        if self.any_may_be_set:
            return [UNKNOWN]
        return [os.environ[name]] if name in os.environ else []

    def assign(self, node: Node) -> None:
        name, value = text_of(node.child_by_field_name("name")), node.child_by_field_name("value")
        if "[" in name:  # One item of an array.
            self.forget([name.partition("[")[0]])
            return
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
                number = self.arithmetic(node)
                return UNKNOWN if number is None else str(number)
            case "command_substitution":
                with self.subshell():
                    value = "\n".join(line for child in node.named_children for line in self._printed(child))
                return re.sub(r"\s+", _BREAK, value) if split else value
            case "process_substitution":
                return UNKNOWN
            case "comment" | "variable_assignment":
                return ""
        return re.sub(r"\\(.)", r"\1", text_of(node).replace("\\\n", ""))

    def _printed(self, node: Node) -> list[str]:
        """The lines that a statement prints. Each command is taken to succeed."""
        body = node.child_by_field_name("body")
        if node.type == "list":
            run = node.named_children if node.children[1].type == "&&" else node.named_children[:1]
            is_conditional = node.named_children[0].type == "test_command"
            return [UNKNOWN] if is_conditional else [line for child in run for line in self._printed(child)]
        if node.type == "redirected_statement" and body is not None:
            lines = self._printed(body)
            keeps_output = all(text_of(child).startswith("2>") for child in node.children_by_field_name("redirect"))
            return lines if keeps_output or not lines else [UNKNOWN]
        if node.type != "command":
            return [UNKNOWN]
        words = self.words(node.named_children)
        if words[:1] == ["cd"]:
            self.change_folder(words[1:])
            return []
        return [output_of(words, self.folder)]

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
        if folder_of := re.fullmatch(r"\$\{(\w+)(?:\[0\])?%/\*\}", text_of(node).strip()):
            path = "".join(self.look_up(folder_of[1])[:1])
            return UNKNOWN if UNKNOWN in path else path.rsplit("/", 1)[0]
        found = re.fullmatch(r"\$\{?(#?)(\w+|[@*])(?:\[([@*]|\d+)\])?(:?[-=+?]|\}?$).*", text_of(node).strip(), re.S)
        if found is None:
            return UNKNOWN
        counts, name, index, modifier = found.groups()
        values = self.look_up(name)
        if values == [UNKNOWN]:
            return UNKNOWN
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

    def arithmetic(self, node: Node) -> int | None:
        """The last of the expressions in `(( ))` or `$(( ))`. Their assignments take effect."""
        numbers = [self._number(child) for child in node.named_children]
        return numbers[-1] if numbers else None

    def _number(self, node: Node) -> int | None:
        symbols = [child.type for child in node.children if not child.is_named]
        operands = node.named_children
        match node.type, symbols:
            case "parenthesized_expression", _:
                return self.arithmetic(node)
            case "postfix_expression" | "unary_expression", ["++" | "--" as symbol]:
                old = self._number(operands[0])
                new = self._store(operands[0], calculate(old, symbol[0], 1))
                return old if node.type == "postfix_expression" else new
            case "binary_expression", ["="]:
                return self._store(operands[0], self._number(operands[-1]))
            case "binary_expression", ["+=" | "-=" | "*=" | "/=" | "%=" as symbol]:
                result = calculate(self._number(operands[0]), symbol[0], self._number(operands[-1]))
                return self._store(operands[0], result)
            case "binary_expression", ["+" | "-" | "*" | "/" | "%" as symbol]:
                return calculate(self._number(operands[0]), symbol, self._number(operands[-1]))
        if node.type.endswith("_expression") or node.type == "variable_assignment":
            self.forget_assigned_in(text_of(node))
            return None
        value = self.text(node)
        return integer("".join(self.look_up(value)) if value.isidentifier() else value)

    def _store(self, variable: Node, number: int | None) -> int | None:
        name, bracket, _ = self.text(variable).partition("[")
        self.values[name] = [UNKNOWN if number is None or bracket else str(number)]
        return number
