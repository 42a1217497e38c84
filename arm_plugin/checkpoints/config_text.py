"""Reads the config that mmengine stores in a checkpoint, without running it."""

import ast
from typing import Any


def parse_config(text: str) -> dict[str, Any]:
    try:
        lines = [line for line in ast.parse(text).body if isinstance(line, ast.Assign)]
    except SyntaxError:  # another project's config, with objects printed into it
        return {}
    return {ast.unparse(line.targets[0]): _literal(line.value) for line in lines}


def _literal(node: ast.expr) -> Any:
    """A value of the config that mmengine stores as Python source, read without running it."""
    if isinstance(node, ast.Call) and node.args:  # keys that are no names: dict({"a.b": 1})
        return _literal(node.args[0]) if isinstance(node.args[0], ast.Dict) else None
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {key.value: _literal(value) for key, value in pairs if isinstance(key, ast.Constant)}
    if isinstance(node, ast.Call):
        return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(item) for item in node.elts]
    try:
        return ast.literal_eval(node)
    except ValueError:
        return None
