"""Turn a function, and what it uses, into a script that any process can run."""

import ast
import builtins
import inspect
import linecache
import math
import os
import symtable
import sys
import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, ModuleType
from typing import Any

from d2l_local.frameworks import TRACKS

import numpy as np

PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, list, tuple, set)


def script_of(worker: Callable[..., Any], /, **arguments: Any) -> str:
    """The text of a script that calls `worker(**arguments)`, and names what it returns `result`.

    It holds the source of `worker` and of the functions beside it that it uses, the imports that
    those need, and plain constants. Arguments are plain values, or such functions. If the script
    would not do what the call does here, then it is refused with a TypeError or ValueError.
    """
    if not inspect.isfunction(inspect.unwrap(worker)):
        raise TypeError(f"the worker must be a function made with `def`, not {worker!r}")
    inspect.signature(worker).bind(**arguments)
    script = _Script(inspect.unwrap(worker).__globals__)
    call = ", ".join(f"{name}={script.argument(name, value)}" for name, value in arguments.items())
    main = f'if __name__ == "__main__":\n    result = {script.argument("worker", worker)}({call})'
    parts = [script.header(), "\n".join(script.constants), *script.functions, main]
    return "\n\n\n".join(filter(None, parts)) + "\n"


class _Script:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace, self.seen = namespace, set[str]()
        self.imports: list[str] = []
        self.constants: list[str] = []
        self.functions: list[str] = []
        self.mutables: set[int] = set()

    def header(self) -> str:
        """The imports, after a line that prepares each framework as its adapter would."""
        used = {part for line in self.imports for part in line.replace(".", " ").split()[1:3]}
        used |= {"tensorflow"} if "keras" in used else set()
        loads = [f"frameworks.load({track!r})" for track, name in TRACKS.items() if name in used]
        first = ["from d2l_local import frameworks", *loads] if loads else []
        return "\n".join([*first, *sorted(set(self.imports))])

    def argument(self, name: str, value: Any) -> str:
        if not self._is_ours(value):
            return self._literal(name, value)
        own: str = value.__name__
        if self.namespace.get(own) is not value:
            raise ValueError(
                f"{own} has to be defined with `def`, at the top level of a cell or a "
                "file. If you have redefined it, pass the new one."
            )
        self._add(own)
        return own

    def _is_ours(self, value: Any) -> bool:
        inner = inspect.unwrap(value) if callable(value) else None
        return inspect.isfunction(inner) and inner.__globals__ is self.namespace

    def _add(self, name: str) -> None:
        if name in self.seen or name not in self.namespace or name[:2] == name[-2:] == "__":
            return
        self.seen.add(name)
        value = self.namespace[name]
        if hasattr(builtins, name) and inspect.unwrap(value) is getattr(builtins, name):
            return  # IPython puts its own wrapper of `open` among a notebook's names
        alias = "" if name == getattr(value, "__name__", "") else f" as {name}"
        if isinstance(value, ModuleType):
            self.imports.append(f"import {value.__name__}{alias}")
        elif self._is_ours(value) and value.__name__ != name:
            self.functions.append(f"{name} = {self.argument(name, value)}")
        elif self._is_ours(value):
            try:
                source = textwrap.dedent(inspect.getsource(value)).strip()
            except OSError as error:
                raise ValueError(f"{name} has no source: define it in a cell or a file") from error
            for used in _globals_in(symtable.symtable(source, name, "exec")):
                self._add(used)
            if reason := why_not_from_source(value, source):
                raise ValueError(f"{name} cannot be written into a script, because it {reason}.")
            self._add_submodules(source)
            self.functions.append(source)
        elif home := self._home_of(value):
            self.imports.append(f"from {home} import {value.__name__}{alias}")
        else:
            self.constants.append(f"{name} = {self._literal(name, value)}")

    def _add_submodules(self, source: str) -> None:
        """Importing `xml` does not import `xml.dom`, so import each such name that is used."""
        for node in (x for x in ast.walk(ast.parse(source)) if isinstance(x, ast.Attribute)):
            root, _, rest = ast.unparse(node).partition(".")
            name = f"{getattr(package := self.namespace.get(root), '__name__', '')}.{rest}"
            if isinstance(package, ModuleType) and name in sys.modules:
                own = root == package.__name__  # or the import would bind a name of its own
                self.imports.append(f"import {name}" if own else f"__import__({name!r})")

    def _literal(self, name: str, value: Any) -> str:
        kind = type(value)
        if kind in (list, set, dict):
            if id(value) in self.mutables:
                raise ValueError(f"`{name}` shares a {kind.__name__}, which a script would copy.")
            self.mutables.add(id(value))
        if kind is dict:
            pairs = (map(partial(self._literal, name), pair) for pair in value.items())
            return f"{{{', '.join(map(': '.join, pairs))}}}"
        if kind in (list, tuple, set) and value:
            items = ", ".join(self._literal(name, item) for item in value)
            comma = "," * (len(value) == 1)
            forms = {"list": f"[{items}]", "tuple": f"({items}{comma})", "set": f"{{{items}}}"}
            return forms[kind.__name__]
        if isinstance(value, np.number | np.bool_ | np.str_) and type(value.item()) in PLAIN:
            number = self._literal(name, value.item())
            if not isinstance(value, np.timedelta64):  # whose unit would be lost
                return f"__import__('numpy').dtype({value.dtype.str!r}).type({number})"
        if kind is float and not math.isfinite(value):
            return f"float({str(value)!r})"
        if kind in PLAIN:
            return repr(value)
        raise TypeError(
            f"`{name}` is a {kind.__name__}, which cannot be written into a worker's script. "
            "Make, load or define it inside the worker. Numbers, strings, and lists, tuples and "
            "dicts of them can be passed."
        )

    def _home_of(self, value: Any) -> str | None:
        """The module from which a function or class can be imported."""
        home = getattr(value, "__module__", None) if callable(value) else None
        there = getattr(sys.modules.get(home or ""), getattr(value, "__name__", ""), None)
        return home if there is value and home != self.namespace.get("__name__") else None


def _globals_in(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_declared_global() or (symbol.is_global() and symbol.is_referenced()):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _globals_in(child)


def why_not_from_source(function: Callable[..., Any], source: str) -> str | None:
    inner = inspect.unwrap(function)
    if names := inner.__code__.co_freevars:
        return f"uses {', '.join(names)} from the function in which it was made"
    if _edited(inner.__code__):
        return "was imported from a file that has changed since"
    namespace = dict(inner.__globals__)
    try:
        exec(source, namespace)
        again = namespace[inner.__name__]
    except Exception as error:
        return f"cannot be defined again from its source ({error})"
    texts = set(_constants(inspect.unwrap(again).__code__)) - {again.__doc__}
    if not texts <= set(_constants(inner.__code__)):
        return "holds a string that changes when its source is unindented"
    if list(_layers(again)) != list(_layers(function)):
        return "has defaults, decorators or attributes that its source no longer gives it"
    return None


def _edited(code: CodeType) -> bool:
    import psutil

    path = code.co_filename
    is_a_cell = linecache.cache.get(path, ())[1:2] == (None,)  # kept in memory, with no date
    started = psutil.Process().create_time()
    if is_a_cell or not os.path.isfile(path) or os.path.getmtime(path) < started:
        return False
    try:
        now = compile("".join(linecache.getlines(path)), path, "exec", dont_inherit=True)
    except SyntaxError:
        return True
    return code not in _codes(now)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _constants(code: CodeType) -> Iterator[str]:
    return (x for each in _codes(code) for x in each.co_consts if isinstance(x, str) and "\n" in x)


def _layers(function: Any) -> Iterator[object]:
    """What was fixed when it was defined: for each decorator, and then for the function."""
    while hasattr(function, "__wrapped__"):
        cells = getattr(function, "__closure__", None) or ()
        plain = [cell for cell in cells if _is_plain(cell)]
        yield type(function), function.__code__ if inspect.isfunction(function) else None
        yield [repr(cell.cell_contents) for cell in plain]
        function = function.__wrapped__
    named = (function.__kwdefaults__ or {}) | vars(function)
    yield list(named)
    for value in [*(function.__defaults__ or ()), *named.values()]:
        is_lambda = getattr(value, "__name__", "") == "<lambda>"  # a new one each time
        yield value.__code__.co_code if is_lambda else (type(value), repr(value))


def _is_plain(cell: Any) -> bool:
    try:
        return isinstance(cell.cell_contents, int | float | str)
    except ValueError:  # it is empty
        return False
