"""The commands that a shell script would run, with their variables expanded. Nothing is executed."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from fitcheck.sources.files import read_text
from fitcheck.sources.recipes import shell_files
from fitcheck.sources.recipes.document import LIMIT_MIB
from fitcheck.sources.recipes.shell_output import integer
from fitcheck.sources.recipes.shell_words import Variables, text_of
from fitcheck.sources.recipes.source import UNKNOWN
from fitcheck.spec.errors import FitcheckError

_MOST_COMMANDS = 10_000
_SHELLS = ("bash", "sh", "zsh")
_READERS = {"read": "REPLY", "mapfile": "MAPFILE", "readarray": "MAPFILE", "getopts": "OPTARG"}
"""The builtins that fill the variables that they name, and the one that each fills unasked."""
_ENV_FILE = re.compile(r"""\$\( *(?:cat|xargs *<|<|e?grep -v (?:'\^#'|"\^#")) *([\w./-]+) *(?:\| *xargs *)?\)""")
"""The usual ways to hand a file of assignments to `export`."""
_MACHINE_SETUP = re.compile(r"\b(conda|mamba|micromamba|pyenv|pixi|brew|spack|modulecmd|ssh-agent)\b")
"""Programs whose output a script evaluates to find its tools. It sets no variable of the job."""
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
    written: dict[str, str]
    """The text of each file written before it, by a pattern of its path. Of several that match, the last holds."""


@dataclass
class Script:
    commands: list[Command] = field(default_factory=list)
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
        self.written: dict[str, str] = {}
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
            case "declaration_command":
                self.declare(node)
            case "compound_statement" if _is_arithmetic(node):
                self.variables.arithmetic(node)
            case "subshell":
                with self.variables.subshell():
                    self.run_all(node.named_children)
            case "pipeline":
                for part in node.named_children:
                    with self.variables.subshell():
                        self.run(part)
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
                self.choose(node)
            case "c_style_for_statement":
                self.variables.forget_assigned_in(text_of(node).partition("))")[0])
                self.maybe([node.named_children[-1:], []])
            case "while_statement":
                self.maybe([node.named_children, []])
            case "unset_command":
                for name in node.named_children:
                    self.variables.values[text_of(name)] = []
            case _:
                self.run_all(node.named_children)

    def run_all(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.next_sibling is not None and node.next_sibling.type == "&":
                with self.variables.subshell():
                    self.run(node)
            else:
                self.run(node)

    def declare(self, node: Node) -> None:
        """export, local, declare and readonly."""
        options = "".join(text_of(child) for child in node.named_children if text_of(child).startswith("-"))
        is_local = node.children[0].type in ("local", "declare", "typeset") and "g" not in options
        for child in node.named_children:
            name = text_of(child.child_by_field_name("name") or child)
            if child.type == "variable_assignment":
                if is_local:
                    self.variables.make_local(name)
                self.variables.assign(child)
                if "n" in options or ("i" in options and not "".join(self.variables.look_up(name)).isdecimal()):
                    self.variables.forget([name])  # A reference to another variable, or arithmetic.
            elif child.type == "variable_name":
                if is_local and self.variables.make_local(name):
                    self.variables.values[name] = []
            else:
                self.declare_words(child)

    def declare_words(self, node: Node) -> None:
        """Assignments that are quoted, or that a command prints."""
        env_file = _ENV_FILE.fullmatch(text_of(node))
        if env_file and (path := self.find(env_file[1])):
            self.run_text(read_text(path, LIMIT_MIB))
            return
        for word in self.variables.words([node]):
            if assignment := _ASSIGNMENT.fullmatch(word):
                self.variables.values[assignment[1]] = [assignment[2]]
            elif UNKNOWN in word:
                self.variables.forget_all()

    def write(self, patterns: Iterable[str], text: str = UNKNOWN) -> None:
        """The commands so far keep the files as they saw them."""
        if new := dict.fromkeys(patterns, text):
            self.written = {pattern: old for pattern, old in self.written.items() if pattern not in new} | new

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

    def chain(self, node: Node) -> bool | None:
        """Reads `a && b` or `a || b`, and tells whether it succeeds. A command is taken to succeed."""
        if node.type == "test_command":
            return self.variables.test(node)
        if node.type != "list":
            self.run(node)
            return None if _is_arithmetic(node) else True
        first, *rest = [child for child in node.named_children if child.type != "comment"]
        needs_success = any(child.type == "&&" for child in node.children)
        holds = self.chain(first)
        if holds is None:
            self.maybe([rest, []])
            return None
        return self.chain(rest[0]) if holds == needs_success else holds

    def choose(self, node: Node) -> None:
        """`case`. An empty subject is as a rule an argument that the script is yet to be given."""
        items = [item for item in node.named_children if item.type == "case_item"]
        subject = self.variables.text(node.named_children[0])
        patterns = [[self.variables.text(value) for value in item.children_by_field_name("value")] for item in items]
        falls_through = any(item.child_by_field_name("fallthrough") for item in items)
        is_plain = not re.search(r"[()]", subject + "".join(pattern for group in patterns for pattern in group))
        if subject and UNKNOWN not in subject and is_plain and not falls_through:
            for item, group in zip(items, patterns, strict=True):
                if any(fnmatchcase(subject, pattern) for pattern in group):
                    self.run(item)
                    return
        else:
            branches = [[item] for item in items]
            self.maybe(branches if ["*"] in patterns else [*branches, []])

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
        outputs = [redirect for redirect in redirects if re.match(r"[\d&]?>", text_of(redirect))]
        files = [
            name
            for redirect in outputs
            for name in self.variables.words(redirect.children_by_field_name("destination")[:1])
        ]
        self.write(shell_files.edited(name, self.variables.folder) for name in files)
        if body is None:
            return
        if body.type != "command":
            self.run(body)
        elif document:
            appends = any(text_of(redirect).startswith(">>") for redirect in outputs)
            self.here_document(body, document, [] if appends else files)
        else:
            # The parser gives the words that follow a redirection to the redirection.
            self.command(body, [word for target in targets for word in target[1:]])

    def here_document(self, command: Node, document: Node, files: list[str]) -> None:
        words = self.unwrapped(self.variables.words(command.named_children), {})
        program, *arguments = words or [""]
        text = self.variables.here_document(document)
        if program in ("cat", "tee") and not {"-a", "--append"} & set(arguments):
            names = [*files, *arguments] if program == "tee" else files
            if program == "tee" or not arguments:
                self.write((shell_files.exactly(name, self.variables.folder) for name in names), text)
        elif program in (*_SHELLS, "sbatch"):
            with self.variables.subshell():
                self.run_text(text)
        elif shell_files.is_interpreter(program) or UNKNOWN in program:
            self.write(shell_files.changed_by_code(self.with_variables(" ".join([text, *arguments]))))
        elif words:
            self.command(command, [])
        # The parser gives what follows on the same line to the here-document.
        self.run_all(child for child in document.named_children if child.type in ("pipeline", "command", "list"))

    def with_variables(self, code: str) -> str:
        """Another language's code, followed by the variables that it may take from its environment."""
        names = re.findall(r"""['"{](\w+)['"}]""", code)
        return " ".join([code, *(value for name in names for value in self.variables.values.get(name, []))])

    def command(self, node: Node, trailing: list[Node]) -> None:
        assignments = [child for child in node.named_children if child.type == "variable_assignment"]
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument"), *trailing]
        words = self.variables.words(parts)
        before = dict(self.variables.values)
        for assignment in assignments:
            self.variables.assign(assignment)
        own = {name: before.get(name) for name, value in self.variables.values.items() if before.get(name) != value}
        if words[:1] in (["eval"], ["source"], ["."]) and words[1:2] == [UNKNOWN]:
            if not _MACHINE_SETUP.search(text_of(node)):
                self.variables.forget_all()
        elif words := self.unwrapped(words, own):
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
            with self.variables.function(arguments):
                self.run(self.functions[program])
        elif program == "cd":
            self.variables.change_folder(arguments)
        elif program in _READERS:
            self.variables.forget([_READERS[program], *filter(str.isidentifier, operands)])
        elif program == "printf" and arguments[:1] == ["-v"]:
            self.variables.forget(arguments[1:2])
        elif program == "let":
            self.let(arguments)
        elif program == "shift":
            self.variables.arguments = self.variables.arguments[integer("".join(operands)) or 1 :]
        elif program == "set" and arguments[:1] == ["--"]:
            self.variables.arguments = arguments[1:]
        elif program == "eval":
            self.run_text(" ".join(arguments))
        elif program in _SHELLS and operands and any(re.fullmatch(r"-\w*c", word) for word in arguments):
            with self.variables.subshell():
                self.run_text(operands[0])
        elif program in ("source", ".") and operands:
            self.include(operands[0], arguments[1:] or self.variables.arguments)
        elif program in _SHELLS and operands:
            self.start(operands[0], arguments[arguments.index(operands[0]) + 1 :])
        elif program.endswith(".sh"):
            self.start(words[0], arguments)
        else:
            environment = {name: " ".join(value) for name, value in self.variables.values.items() if value}
            folder = self.variables.folder
            self.script.commands.append(Command(words, environment, folder, line, emptied_flags, self.written))
            if shell_files.is_interpreter(program) and {"-c", "-e"} & set(arguments[:2]):
                self.write(shell_files.changed_by_code(self.with_variables(" ".join(arguments))))
            self.write(shell_files.changed_by(words, folder))

    def let(self, expressions: list[str]) -> None:
        for expression in expressions:
            if re.fullmatch(r"[\w\s=+*/%()-]+", expression):
                self.run_text(f"(( {expression} ))")
            else:
                self.variables.forget_assigned_in(expression)

    def start(self, name: str, arguments: list[str]) -> None:
        """Another script, in a shell of its own."""
        with self.variables.subshell():
            self.variables.started = str(self.find(name) or name)
            self.include(name, arguments)

    def include(self, name: str, arguments: list[str]) -> None:
        """Another script of the project. One that sets up the machine, such as conda's, holds no part of a job."""
        if name.endswith((".sh", ".env")) and Path(name).name != "conda.sh" and (path := self.find(name)):
            before, self.variables.current_file = self.variables.current_file, str(path)
            with self.variables.given(arguments):
                self.run_text(read_text(path, LIMIT_MIB))
            self.variables.current_file = before

    def find(self, name: str) -> Path | None:
        paths = (self.variables.folder / name, self.path.parent / self.variables.folder / name)
        return next((path.absolute() for path in paths if os.path.isfile(path)), None)  # noqa: PTH113 - never raises


def _is_arithmetic(node: Node) -> bool:
    return node.type == "compound_statement" and node.children[0].type == "(("


def _first_error(node: Node) -> Node:
    broken = next((child for child in node.children if child.has_error), None)
    return node if broken is None or node.is_error else _first_error(broken)
