"""Whether a user's cells read the parameter `seed`, decided from their parsed code."""

import ast
import re
from collections.abc import Iterable, Iterator

# A line of IPython's own syntax. It captures the indent, and any statement after %time.
_MAGIC = re.compile(r"(?m)^([ \t]*)(?:%%.*|%time(?:it)?[ \t]+(?!-)(.*)|[%!].*)$")
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def reads_seed(cells: Iterable[str]) -> bool:
    """If they do, their data or code may differ by seed, and each seed must run on its own.

    >>> reads_seed(["p = experiments.parameters('mine', globals())", "default_rng(p.seed)"])
    True
    >>> reads_seed(["print('one seed each')", "np.random.seed(0)"])
    False
    """
    statements: list[ast.stmt] = []
    for cell in cells:
        try:
            statements += ast.parse(_MAGIC.sub(_without_magic, cell)).body
        except SyntaxError:  # IPython has more syntax than we undo, so we assume the worst
            if re.search(r"\bseed\b", cell):
                return True
    tree = ast.Module(statements, [])
    return any(_reads(tree, _names_of_parameters(tree), _measures(tree), is_shadowed=False))


def _without_magic(line: re.Match[str]) -> str:
    indent, timed_statement = line.groups()
    return indent + (timed_statement or "pass")


def _names_of_parameters(tree: ast.AST) -> set[str]:
    """The names that may hold the result of `experiments.parameters`."""
    names = {"params"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            source = ast.unparse(node.value)
            if source in names or re.match(r"[\w.]*\b(parameters|replace)\(", source):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                names.update(map(ast.unparse, targets))
    return names


def _measures(tree: ast.AST) -> set[str]:
    """The functions that are a study's `measure`. Each reads the seed of its own run."""
    keywords = [node for node in ast.walk(tree) if isinstance(node, ast.keyword)]
    return {ast.unparse(keyword.value) for keyword in keywords if keyword.arg == "measure"}


def _reads(
    node: ast.AST, holders: set[str], measures: set[str], is_shadowed: bool
) -> Iterator[bool]:
    """Yields, for each mention of a seed, whether it may be the parameter.

    `holders` are the names that may hold the parameters. `is_shadowed` says that `seed` is an
    argument of a function around this node.
    """
    if isinstance(node, _Function):
        arguments = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        yield from _reads(node.args, holders, measures, is_shadowed)  # the default values
        is_shadowed = is_shadowed or "seed" in arguments
        name = ast.unparse(node) if isinstance(node, ast.Lambda) else node.name
        if name not in measures:
            holders = holders | arguments
    match node:
        case ast.Name(id="seed", ctx=ast.Load()):
            yield not is_shadowed
        case ast.Attribute(attr="seed", value=holder):
            yield ast.unparse(holder) in holders or isinstance(holder, ast.Call)
        case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value="seed"), *_]):
            yield True
        case ast.Subscript(value=ast.Call(), slice=ast.Constant(value="seed")):  # as of globals()
            yield True
    for child in ast.iter_child_nodes(node):
        yield from _reads(child, holders, measures, is_shadowed)
