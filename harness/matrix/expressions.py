"""Axes that are named by an expression of others, such as `past_length + length`."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Mod: operator.mod,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.USub: operator.neg,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floor": math.floor, "ceil": math.ceil, "ceiling": math.ceil, "min": min, "max": max,
    "floordiv": operator.floordiv, "mod": operator.mod,
}  # fmt: skip
_LONGEST = 200  # characters


def names_in(axis: object) -> set[str]:
    """The axes that an expression is made of. None for a size or a plain name."""
    tree = _parsed(axis)
    nodes = ast.walk(tree) if tree else ()
    return {n.id for n in nodes if isinstance(n, ast.Name) and n.id.lower() not in _FUNCTIONS}


def evaluate(axis: object, sizes: Mapping[str, int]) -> int | None:
    """None unless it is an expression that these sizes give a size to."""
    if tree := _parsed(axis):
        with suppress(LookupError, ArithmeticError, TypeError):
            return size if (size := math.floor(_value(tree, sizes))) >= 0 else None
    return None


def _parsed(axis: object) -> ast.expr | None:
    if isinstance(axis, str) and len(axis) <= _LONGEST:
        with suppress(SyntaxError, ValueError):
            tree = ast.parse(axis.strip(), mode="eval").body
            return tree if isinstance(tree, ast.BinOp | ast.Call) else None
    return None


def _value(node: ast.expr, sizes: Mapping[str, int]) -> Any:
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name):
            return sizes[name]
        case ast.BinOp(left, sign, right):
            return _OPERATORS[type(sign)](_value(left, sizes), _value(right, sizes))
        case ast.UnaryOp(sign, operand):
            return _OPERATORS[type(sign)](_value(operand, sizes))
        case ast.Call(ast.Name(name), arguments):
            return _FUNCTIONS[name.lower()](*(_value(each, sizes) for each in arguments))
    raise LookupError(ast.dump(node))
