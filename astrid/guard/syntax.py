"""Parsing with tree-sitter, and the places where its grammar is known to read a command differently from bash."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING

from astrid.guard.words import source

if TYPE_CHECKING:
    from tree_sitter import Language, Node

_CONTROL = frozenset(map(chr, range(32))) - {"\t", "\n"}


@cache
def _language() -> Language:
    import tree_sitter_bash
    from tree_sitter import Language

    return Language(tree_sitter_bash.language())


def parse(text: str) -> tuple[Node, bool]:
    """The tree, and whether it can be relied on as a whole."""
    from tree_sitter import Parser

    root = Parser(_language()).parse(text.encode(errors="replace")).root_node
    pieces = text.split("\\\n")
    splits_a_word = any(a[-1:].strip() and b[:1] not in (" ", "\t") for a, b in pairwise(pieces))
    return root, not root.has_error and not splits_a_word and _CONTROL.isdisjoint(text)


def misread(node: Node, script: bytes) -> bool:
    """Whether bash could find a command in this node that the tree does not show."""
    match node.type:
        case "word":
            text = _unescaped(source(node))
            return _substitutes(text) > 0 or "<(" in text or ">(" in text or "\n" in text
        case "string_content" | "regex" | "extglob_pattern":
            in_command = node.parent is not None and node.type == "regex" and node.parent.type == "command"
            return in_command or _substitutes(source(node)) > 0
        case "file_redirect" | "herestring_redirect" | "variable_assignment" | "concatenation":
            return len(lines(node.children, script)) > 1
        case "expansion":  # quotes mean something else in here
            return any(child.type.endswith("_string") and _substitutes(source(child)) for child in _parts(node))
        case "command_substitution":
            text = source(node).strip()
            return text.startswith("`") and ("`" in text[1:-1] or "\\" in text)
        case "comment":
            before = script[max(node.start_byte - 2, 0) : node.start_byte]
            return before[-1:] not in b" \t\n;" or before.startswith(b"\\")
        case "heredoc_redirect":
            return _misread_heredoc(node, script)
        case "test_command":  # between single brackets these are the shell's operators, not the test's
            operators = {"<", ">", ">>", "|", "||", "&", "&&"}
            single = node.children[0].type == "["
            return single and ("\n" in source(node) or any(part.type in operators for part in _parts(node)))
    return False


def lines(nodes: Sequence[Node], script: bytes) -> list[list[Node]]:
    """The grammar can carry one command on over a line end, where bash starts another."""
    found = [list(nodes[:1])]
    for before, node in pairwise(nodes):
        if b"\n" in script[before.end_byte : node.start_byte].replace(b"\\\n", b""):
            found.append([])
        found[-1].append(node)
    return found


def _misread_heredoc(node: Node, script: bytes) -> bool:
    parts = {child.type: child for child in node.children}
    if not parts.keys() >= {"heredoc_start", "heredoc_body", "heredoc_end"}:
        return True
    start, body, end = source(parts["heredoc_start"]), parts["heredoc_body"], parts["heredoc_end"]
    mark = start.strip("'\"\\")
    indent = "\t" if "<<-" in parts else ""
    last = script[script.rfind(b"\n", 0, end.start_byte) + 1 : end.end_byte + 1].decode(errors="replace")
    inside = [line.lstrip(indent) for line in source(body).split("\n")]
    if mark in inside or last.lstrip(indent).removesuffix("\n") != mark or any(char in mark for char in "'\"\\;|&<>()"):
        return True
    seen = [source(child) for child in body.named_children if child.type != "heredoc_content"]
    return mark == start and _substitutes(source(body)) > sum(map(_substitutes, seen))


def fed_text(redirects: Sequence[Node]) -> str | None:
    """The text of the here-document that is a command's only input, if bash passes it on unchanged."""
    inputs = [node for outer in redirects for node in (outer, *outer.children) if _is_input(node)]
    if len(inputs) != 1 or inputs[0].children[0].type != "<<":
        return None
    parts = {child.type: source(child) for child in inputs[0].children}
    body, quoted = parts.get("heredoc_body", ""), parts.get("heredoc_start", "").startswith(("'", '"', "\\"))
    return body if quoted or not set(body) & set("$`\\") else None


def _is_input(node: Node) -> bool:
    return node.type.endswith("_redirect") and any(child.type.startswith("<") for child in node.children)


def _parts(node: Node) -> list[Node]:
    """What a node is made of, short of the commands nested in it."""
    parts = list(node.children)
    for part in parts:
        if part.type != "command_substitution":
            parts.extend(part.children)
    return parts


def _unescaped(text: str) -> str:
    return text.replace("\\\\", "_").replace("\\`", "_").replace("\\$", "_")


def _substitutes(text: str) -> int:
    text = _unescaped(text)
    return text.count("`") + text.count("$(")


def evaluates(node: Node) -> bool:
    """Whether bash treats a variable's value as an expression here, which can run a command hidden in that value."""
    match node.type:
        case "arithmetic_expansion":
            return any(part.type in ("variable_name", "word", "command_substitution") for part in _parts(node))
        case "compound_statement" | "c_style_for_statement":
            return any(child.type == "((" for child in node.children)
        case "subscript":
            return bool(source(node).partition("[")[2].strip("]@*0123456789"))
        case "expansion":
            return any(child.type in ("!", "@", ":", "=", ":=") for child in node.children)
        case "test_command":
            numeric = ("-eq", "-ne", "-lt", "-le", "-gt", "-ge") if node.children[0].type == "[[" else ()
            return any(source(part) in ("-v", *numeric) for part in _parts(node) if part.type == "test_operator")
    return False
