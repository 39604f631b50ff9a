"""The flags of `train`, read from the source that declares them, because importing it would start JAX."""

import ast
from collections.abc import Iterator
from pathlib import Path

from simplenn_jax.config.options import KINDS, Flag
from simplenn_jax.runs.inputs import INPUTS

_PACKAGE = Path(__file__).parent.parent


def _options(source: str) -> Iterator[tuple[str, Flag]]:
    kinds = {kind.__name__: kind for kind in KINDS}
    classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    for field in (node for cls in classes for node in cls.body):
        match field:
            case ast.AnnAssign(ast.Name(name), annotation, ast.Call(ast.Name("option"), [_, help], keywords)):
                given = {keyword.arg: ast.unparse(keyword.value).strip("'") for keyword in keywords}
                kind = given.get("kind", ast.unparse(annotation).split()[0])
                yield given.get("flag", name), Flag(kinds[kind], ast.literal_eval(help))


def _declared() -> dict[str, Flag]:
    flags = {name: flag for name, flag in INPUTS.items() if name != "data"}
    for file in (_PACKAGE / "training" / "settings.py", *sorted(_PACKAGE.glob("solvers/*.py"))):
        source = file.read_text("utf-8")
        for name, flag in _options(source) if "= option(" in source else ():
            flags[name] = flag._replace(help=f"{flags[name].help} {flag.help}") if name in flags else flag
    return flags


FLAGS = _declared()
