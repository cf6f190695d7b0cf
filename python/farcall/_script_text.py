"""Finds the text of a function."""

import ast
import contextlib
import inspect
import io
import sys
import tokenize
import unicodedata
from collections.abc import Iterator
from types import CodeType, FunctionType

from farcall._errors import ScriptError

_MAX_HISTORY_LINES = 1000


def find_text(function: FunctionType) -> tuple[str, int]:
    """Its `def`, and the number of that text's first line."""
    code = function.__code__
    try:
        lines, first_line = inspect.getsourcelines(code)
    except OSError as error:
        found = next(filter(None, (_find_in(text, code) for text in _typed_programs())), None)
        if found is None:
            raise ScriptError(
                f"the source of '{function.__name__}' cannot be read. Define it in a file or a "
                "notebook."
            ) from error
        lines, first_line = found, code.co_firstlineno
    return _with_normal_names("".join(lines)), first_line


def parse_definition(text: str) -> ast.FunctionDef | ast.AsyncFunctionDef:
    # The `if` lets an indented definition parse as it is.
    tree = ast.parse(f"if True:\n{text}" if text[0].isspace() else text)
    return next(n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef))


def _typed_programs() -> Iterator[str]:
    """What `python -c` was given, and what has been typed at the prompt, the latest first."""
    if sys.argv[:1] == ["-c"]:
        yield sys.orig_argv[-len(sys.argv)]
    if readline := sys.modules.get("readline"):
        last = readline.get_current_history_length()
        numbers = range(max(1, last - _MAX_HISTORY_LINES), last + 1)
        history = [readline.get_history_item(number) or "" for number in numbers]
        for start in reversed(range(len(history))):
            if history[start].startswith(("def ", "class ")):
                rest = range(start + 1, len(history))
                end = next((i for i in rest if history[i][:1] not in " \t)#"), len(history))
                yield "\n".join(history[start:end])


def _find_in(program: str, code: CodeType) -> list[str] | None:
    """The lines of `program` that compile to `code`, if there are such."""
    with contextlib.suppress(SyntaxError, ValueError):
        for each in _nested(compile(program, code.co_filename, "exec", dont_inherit=True)):
            if _essence(each) == _essence(code):
                return inspect.getblock(io.StringIO(program).readlines()[each.co_firstlineno - 1 :])
    return None


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _essence(code: CodeType) -> tuple[object, ...]:
    constants = [_essence(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
    return code.co_name, code.co_code, code.co_names, code.co_varnames, constants


def _with_normal_names(text: str) -> str:
    """Python takes two spellings of a name for one if their NFKC forms are equal."""
    if unicodedata.is_normalized("NFKC", text):
        return text
    lines = io.StringIO(text).readlines()
    for token in reversed(list(tokenize.generate_tokens(iter(lines).__next__))):
        if token.type == tokenize.NAME:
            (row, start), (_, end) = token.start, token.end
            line = lines[row - 1]
            lines[row - 1] = line[:start] + unicodedata.normalize("NFKC", token.string) + line[end:]
    return "".join(lines)
