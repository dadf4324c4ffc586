"""A calculator for the model to call. Run this file to write the example's problems."""

import ast
import json
import operator
import random
from collections.abc import Callable
from pathlib import Path

OPERATORS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
# Each has its formula. The numbers are too large for a small model to work out unaided.
PROBLEMS = {
    "A depot has {a} crates of {b} nails each, and {c} loose nails. How many nails is that?": "{a} * {b} + {c}",
    "I buy {a} tiles at {b} cents each, and get {c} cents off in all. How many cents do I pay?": "{a} * {b} - {c}",
    "A hall has {a} rows upstairs and {c} downstairs, each of {b} seats. How many seats has it?": "({a} + {c}) * {b}",
    "A mill makes {a} bolts a day for {b} days, and {c} of them break. How many are left?": "{a} * {b} - {c}",
}


def calculate(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers with + - * / and brackets.
    """
    return f"{_value(ast.parse(expression.strip(), mode='eval').body):.12g}"


def _value(node: ast.expr) -> float:
    """Walks the expression, as `eval` would run whatever the model wrote."""
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError("Use only numbers, + - * / and brackets.")


if __name__ == "__main__":
    draw = random.Random(0)
    for name, count in (("train", 160), ("eval", 32)):
        with Path(__file__).with_name(f"{name}.jsonl").open("w") as file:
            for question, formula in list(PROBLEMS.items()) * (count // len(PROBLEMS)):
                numbers = {key: draw.randint(112, 989) for key in "abc"}
                record = {"question": question.format(**numbers), "answer": calculate(formula.format(**numbers))}
                print(json.dumps(record), file=file)
