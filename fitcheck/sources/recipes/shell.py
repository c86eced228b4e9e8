"""The commands that a shell script would run, with their variables expanded. Nothing is executed."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from fitcheck.sources.files import read_text
from fitcheck.sources.recipes.document import LIMIT_MIB
from fitcheck.sources.recipes.shell_words import Variables, text_of
from fitcheck.sources.recipes.source import UNKNOWN
from fitcheck.spec.errors import FitcheckError

_MOST_COMMANDS = 10_000
_SHELLS = ("bash", "sh", "zsh")
_EDITORS = ("sed", "perl", "yq")
_WRAPPERS = (
    *("nohup", "env", "time", "exec", "nice", "setsid", "stdbuf", "timeout", "sudo", "taskset", "numactl"),
    *("srun", "uv", "uvx", "poetry", "pixi", "conda", "mamba", "micromamba", "docker", "singularity", "apptainer"),
)
PROGRAM = re.compile(
    r"python[\d.]*|torchrun|accelerate|deepspeed|trl|axolotl|llamafactory-cli|lmf|tune|swift|megatron|vllm|unsloth"
    r"|bash|sh|zsh|\S+\.(py|sh)"
)
"""The names of programs that may start a training job."""
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)


@dataclass
class Command:
    words: list[str]
    environment: dict[str, str]
    """The variables that the script itself has set."""
    folder: Path
    """Where `cd` has led, from where the script starts."""
    line: int
    emptied_flags: dict[str, str]
    """The flags whose value is a variable with nothing in it, and that variable."""


@dataclass
class Script:
    commands: list[Command] = field(default_factory=list)
    written: dict[str, str] = field(default_factory=dict)
    """The text of each file that a here-document writes, by its path."""
    changed: set[str] = field(default_factory=set)
    """The names of files that it changes in any other way."""
    unset: list[str] = field(default_factory=list)
    """Variables that stand for whole words of a command, and have no value."""


def read_script(text: str, path: Path) -> Script:
    reader = _Reader(path)
    try:
        reader.run_text(text)
    except RecursionError:
        raise FitcheckError(f"{path} is nested too deeply to be read. Give the launch line alone.") from None
    return reader.script


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path, self.script = path, Script()
        self.variables = Variables(path)
        self.functions: dict[str, Node] = {}
        self.folder = Path()
        self.statements = 0

    def run_text(self, text: str) -> None:
        # Pasted scripts often have spaces after a backslash, or a flag commented out between two others.
        text = re.sub(r"\\[ \t]+\n", "\\\\\n", text.replace("\xa0", " "))
        text = re.sub(r"(?<=\\\n)([ \t]*#.*\n)+", lambda found: "\\\n" * found[0].count("\n"), text)
        root = Parser(Language(tree_sitter_bash.language())).parse(f"{text}\n\n".encode()).root_node
        if root.has_error:
            line = _first_error(root).start_point.row + 1
            raise FitcheckError(f"{self.path} cannot be read as a shell script at line {line}. Check its quotes.")
        self.run(root)

    def run(self, node: Node) -> None:
        self.statements += 1
        if self.statements > _MOST_COMMANDS:
            raise FitcheckError(f"{self.path} runs more than {_MOST_COMMANDS:,} commands, the limit. Give the launch.")
        match node.type:
            case "command":
                self.command(node, [])
            case "variable_assignment":
                self.variables.assign(node)
            case "redirected_statement":
                self.redirected(node)
            case "function_definition":
                self.functions[text_of(node.child_by_field_name("name"))] = node.named_children[-1]
            case "for_statement":
                self.loop(node)
            case "if_statement" | "elif_clause":
                self.branch(node.named_children)
            case "list":
                self.chain(node)
            case "case_statement":
                self.maybe([[item] for item in node.named_children if item.type == "case_item"])
            case "while_statement":
                self.maybe([node.named_children, []])
            case "unset_command":
                for name in node.named_children:
                    self.variables.values[text_of(name)] = []
            case _:
                self.run_all(node.named_children)

    def run_all(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.run(node)

    def maybe(self, branches: list[list[Node]]) -> None:
        """Reads every branch. A variable on which they disagree is unknown afterwards."""
        before, outcomes = self.variables.values, []
        for branch in branches:
            self.variables.values = dict(before)
            self.run_all(branch)
            outcomes.append(self.variables.values)
        merged = dict(before)
        for name in {name for outcome in outcomes for name in outcome}:
            agreed = all(outcome.get(name) == outcomes[0].get(name) for outcome in outcomes)
            merged[name] = outcomes[0][name] if agreed else [UNKNOWN]
        self.variables.values = merged

    def branch(self, nodes: list[Node]) -> None:
        """`nodes` are a condition, its statements, and then any elif and else clauses."""
        condition, *rest = nodes
        clauses = [node for node in rest if node.type in ("elif_clause", "else_clause")]
        body = [node for node in rest if node not in clauses]
        holds = self.variables.test(condition)
        if holds is None:
            self.run(condition)
            has_else = any(clause.type == "else_clause" for clause in clauses)
            branches = [body, *(clause.named_children for clause in clauses)]
            self.maybe(branches if has_else else [*branches, []])
        elif holds:
            self.run_all(body)
        elif clauses and clauses[0].type == "elif_clause":
            self.branch([*clauses[0].named_children, *clauses[1:]])
        else:
            self.run_all(clauses)

    def chain(self, node: Node) -> None:
        """`a && b` and `a || b`. A command is taken to succeed."""
        first, *rest = node.named_children
        needs_success = any(child.type == "&&" for child in node.children)
        if first.type != "test_command":
            self.run_all(node.named_children if needs_success else [first])
        elif (holds := self.variables.test(first)) is None:
            self.maybe([rest, []])
        elif holds == needs_success:
            self.run_all(rest)

    def loop(self, node: Node) -> None:
        name = text_of(node.child_by_field_name("variable"))
        for value in self.variables.words(node.children_by_field_name("value")):
            self.variables.values[name] = [value]
            self.run(node.named_children[-1])

    def redirected(self, node: Node) -> None:
        body = node.child_by_field_name("body")
        redirects = node.children_by_field_name("redirect")
        document = next((redirect for redirect in redirects if redirect.type == "heredoc_redirect"), None)
        if document:
            redirects += document.children_by_field_name("redirect")
        targets = [redirect.children_by_field_name("destination") for redirect in redirects]
        if body is None:
            return
        if body.type != "command":
            self.run(body)
        elif document and not any(text_of(redirect).startswith(">>") for redirect in redirects):
            self.here_document(body, document, [target[0] for target in targets if target])
        else:
            self.script.changed |= {Path(name).name for target in targets for name in self.variables.words(target[:1])}
            # The parser gives the words that follow a redirection to the redirection.
            self.command(body, [word for target in targets for word in target[1:]])

    def here_document(self, command: Node, document: Node, targets: list[Node]) -> None:
        program, *arguments = self.variables.words(command.named_children) or [""]
        text = self.variables.here_document(document)
        if program in ("cat", "tee"):
            for name in [*self.variables.words(targets), *arguments]:
                self.script.written[os.path.normpath(self.folder / name)] = text
        elif program in (*_SHELLS, "sbatch"):
            self.run_text(text)

    def command(self, node: Node, trailing: list[Node]) -> None:
        assignments = [child for child in node.named_children if child.type == "variable_assignment"]
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument"), *trailing]
        words = self.variables.words(parts)
        before = dict(self.variables.values)
        for assignment in assignments:
            self.variables.assign(assignment)
        own = {name: before.get(name) for name, value in self.variables.values.items() if before.get(name) != value}
        if words := self.unwrapped(words, own):
            self.execute(words, node.start_point.row + 1, self.variables.emptied_flags(parts))
            if PROGRAM.fullmatch(Path(words[0]).name):
                self.script.unset += self.variables.unset_among(parts)
        for name, value in own.items():  # What stands before a command is for that command alone.
            self.variables.values[name] = value or []

    def unwrapped(self, words: list[str], own: dict[str, list[str] | None]) -> list[str]:
        """The command that nohup, srun and their like would start."""
        if not words or Path(words[0]).name not in _WRAPPERS or {"install", "add", "activate"} & set(words[1:3]):
            return words
        for index, word in enumerate(words[1:], 1):
            if assignment := _ASSIGNMENT.fullmatch(word):
                own.setdefault(assignment[1], self.variables.values.get(assignment[1]))
                self.variables.values[assignment[1]] = [assignment[2]]
            elif PROGRAM.fullmatch(word.rpartition("/")[2]) and words[index - 1] not in ("-n", "--name", "--with"):
                return words[index:]
        return []

    def execute(self, words: list[str], line: int, emptied_flags: dict[str, str]) -> None:
        program, arguments = Path(words[0]).name or words[0], words[1:]
        operands = [word for word in arguments if not word.startswith("-")]
        if program in self.functions:
            with self.variables.given(arguments):
                self.run(self.functions[program])
        elif program == "cd" and operands:
            self.folder /= operands[0]
        elif program in _EDITORS and any(re.match(r"-\w*i|--in-?place", word) for word in arguments):
            self.script.changed |= {Path(name).name for name in operands}
        elif program == "eval":
            self.run_text(" ".join(arguments))
        elif program in _SHELLS and operands and any(re.fullmatch(r"-\w*c", word) for word in arguments):
            self.run_text(operands[0])
        elif program in (*_SHELLS, "source", ".") and operands:
            self.include(operands[0], arguments[arguments.index(operands[0]) + 1 :])
        elif program.endswith(".sh"):
            self.include(words[0], arguments)
        else:
            environment = {name: " ".join(value) for name, value in self.variables.values.items() if value}
            self.script.commands.append(Command(words, environment, self.folder, line, emptied_flags))

    def include(self, name: str, arguments: list[str]) -> None:
        """Another script of the project. One that sets up the machine, such as conda's, holds no part of a job."""
        if not name.endswith((".sh", ".env")) or Path(name).name == "conda.sh":
            return
        for folder in (self.folder, self.path.parent / self.folder):
            if os.path.isfile(folder / name):  # noqa: PTH113 - never raises
                with self.variables.given(arguments):
                    self.run_text(read_text(folder / name, LIMIT_MIB))
                return


def _first_error(node: Node) -> Node:
    broken = next((child for child in node.children if child.has_error), None)
    return node if broken is None or node.is_error else _first_error(broken)
