"""Checks of every annotated shape. jaxtyping's own import hook fails on Python 3.15."""

import ast
import sys
from importlib.machinery import PathFinder, SourceFileLoader

import beartype
import jaxtyping

_DECORATOR = "_shapes_checked"


class _CheckingLoader(SourceFileLoader):
    def get_code(self, fullname):
        """Always from the source: cached bytecode would be shared with unchecked imports."""
        tree = ast.parse(self.get_source(fullname), self.path)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                decorator = ast.copy_location(ast.Name(_DECORATOR), node)
                # A function is checked as it is written, and a class once it is a dataclass.
                place = 0 if isinstance(node, ast.ClassDef) else len(node.decorator_list)
                node.decorator_list.insert(place, decorator)
        return compile(tree, self.path, "exec")

    def exec_module(self, module):
        setattr(module, _DECORATOR, jaxtyping.jaxtyped(typechecker=beartype.beartype))
        super().exec_module(module)


def check_shapes_in(package):
    """Call it before the package is imported."""

    class Finder:
        @staticmethod
        def find_spec(fullname, path=None, target=None):
            ours = fullname.partition(".")[0] == package
            if spec := ours and PathFinder.find_spec(fullname, path, target):
                spec.loader = _CheckingLoader(fullname, spec.origin)
            return spec or None

    sys.meta_path.insert(0, Finder)
