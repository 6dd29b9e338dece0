"""What a text of SQL names and does, as DuckDB's own tokenizer and parser read it."""

import json
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import duckdb

from pointworld_assets.workspace.errors import UsageError
from pointworld_assets.workspace.text import encodable

Node = dict[str, Any]
"""Of the tree that DuckDB's parser gives."""
FRAME = "SELECT 1 WHERE "
"""It makes a statement of a condition."""
_KINDS = duckdb.token_type
_OPENINGS = {"select", "with", "from", "values", "pivot", "unpivot"}
_WIDE_SPACES = (0xA0, *range(0x2000, 0x2010), 0x202F, 0x205F, 0x2060, 0x3000, 0xFEFF)
_AS_SPACES = {code: " " * len(chr(code).encode()) for code in _WIDE_SPACES}
"""The parser takes these for spaces, and the tokenizer does not. Each keeps its length in bytes."""


class _Token(NamedTuple):
    kind: duckdb.token_type
    start: int
    size: int
    """Both are in the text's UTF-8 bytes."""
    text: str
    """In lower case."""


@lru_cache(64)
def _tokens(sql: str) -> list[_Token]:
    """Without the comments."""
    if encodable(sql) != sql:
        raise UsageError("The SQL has bytes that are not UTF-8.")
    plain = sql.translate(_AS_SPACES)
    content, tokens = plain.encode(), []
    for (start, kind), (end, _) in pairwise([*duckdb.tokenize(plain), (len(content), _KINDS.comment)]):
        if kind != _KINDS.comment:
            spelled = content[start:end].rstrip()
            tokens.append(_Token(kind, start, len(spelled), spelled.decode().lower()))
    return tokens


def names_in(sql: str) -> set[str]:
    """Its names and keywords, in lower case. It may be any fragments of SQL."""
    return {token.text.strip('"`') for token in _tokens(sql) if token.kind in (_KINDS.identifier, _KINDS.keyword)}


def names_in_texts(sql: str) -> set[str]:
    """Those that its texts would have as SQL, as in `query_table('clips')`."""
    texts = (token.text.strip("'$") for token in _tokens(sql) if token.kind == _KINDS.string_const)
    return set[str]().union(*map(names_in, texts))


def reads_as_number(sql: str, name: str) -> bool:
    """Whether the name stands without quotation marks, and its first digits are read as a number."""
    numbers = (token for token in _tokens(sql) if token.kind == _KINDS.numeric_const and token.text != name)
    content = sql.encode().lower()
    return any(content.startswith(name.encode(), token.start) for token in numbers if name.startswith(token.text))


def is_select(sql: str) -> bool:
    """As opposed to a condition. Its first word decides, so that a SELECT with a mistake is reported as one."""
    return any(token.text in _OPENINGS for token in _tokens(sql)[:1])


def without_semicolon(sql: str) -> str:
    """Also with plain spaces outside quotation marks, since DuckDB takes no others in an expression."""
    tokens, content = _tokens(sql), bytearray(sql.translate(_AS_SPACES).encode())
    original = sql.encode()
    for token in (token for token in tokens if token.text.endswith(("'", '"', "`", "$"))):
        end = token.start + token.size
        content[token.start : end] = original[token.start : end]
    end = tokens[-1].start if tokens and tokens[-1].text == ";" else len(content)
    return content[:end].decode().strip()


def is_keyword(name: str) -> bool:
    try:
        duckdb.SQLExpression(name)
    except duckdb.ParserException:
        return bool(name)
    return False


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def selects_every_column(sql: str) -> bool:
    """As `*` and `COLUMNS` do, and a `FROM` with no `SELECT`. The text is a statement or a condition."""
    trees = map(parsed, (sql, FRAME + sql))
    nodes = list(nodes_of(next((tree for tree in trees if not tree["error"]), None)))
    only_describes = any(node.get("show_type") == "DESCRIBE" for node in nodes)
    return any(node.get("class") == "STAR" for node in nodes) and not only_describes


def parsed(statement: str) -> Node:
    """Its `error` says whether the statement could not be read."""
    return dict(json.loads(_serialized(statement)))


@lru_cache(256)
def _serialized(statement: str) -> str:
    """A command asks several things of one condition, and a connection takes longer than most queries."""
    with duckdb.connect() as connection:
        [(text,)] = connection.execute("SELECT json_serialize_sql(?)", [statement]).fetchall()
    return str(text)


def nodes_of(tree: object) -> Iterator[Node]:
    waiting = [tree]
    while waiting:
        part = waiting.pop()
        if isinstance(part, dict):
            yield part
            waiting += part.values()
        elif isinstance(part, list):
            waiting += part
