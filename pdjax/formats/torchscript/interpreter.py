"""Following the syntax trees of TorchScript's subset of Python.

Nothing in them is executed: each name must be a variable, a definition of the file's own or an
entry in the tables of operations, and each step counts against a budget.
"""

import ast
import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from pdjax.formats.limits import MAX_NESTING, contents, require_small_tree, require_within
from pdjax.formats.torchscript import arithmetic, layers, layout, plain
from pdjax.formats.torchscript.archive import Module, Script
from pdjax.formats.torchscript.tensors import Tensor, Trace, UnsupportedError

OPERATIONS = arithmetic.OPERATIONS | layout.OPERATIONS | layers.OPERATIONS
_NAMESPACES = ("torch.", "ops.prim.", "ops.aten.")
_BUILT_IN = ("bool", "float", "int", "len", "print", "str")
_NUMBERS = {"inf": math.inf, "nan": math.nan}
_RESHAPING_IN_PLACE = ("squeeze_", "t_", "transpose_", "unsqueeze_")
Scope = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _Name:
    """A dotted name that is no variable."""

    path: str


@dataclasses.dataclass(frozen=True)
class _Method:
    owner: Module
    definition: ast.FunctionDef


class Record(tuple[Any, ...]):
    """An instance of one of the file's NamedTuples."""

    fields: Sequence[str]


class Interpreter:
    def __init__(self, script: Script, trace: Trace, constants: Sequence[Any]) -> None:
        self._script, self._trace, self._constants, self._depth = script, trace, constants, 0
        # The first error that the code raised. Tracing goes on, until a layer says what it needs.
        self.raised: str | None = None

    def member(self, owner: Module, name: str) -> Any:
        """An attribute, a constant of the class or a method; `NotImplemented` if there is none."""
        if name in owner.attributes:
            return owner.attributes[name]
        body = self._class(owner.kind).body
        self._trace.budget.spend(len(body) // 16)
        for each in body:
            match each:
                case ast.FunctionDef() if each.name == name:
                    return _Method(owner, each)
                case ast.AnnAssign(ast.Name(found), _, ast.expr() as value) if found == name:
                    return self._evaluate(value, {})
                case ast.Assign([ast.Name(found)], value) if found == name:
                    return self._evaluate(value, {})
        return NotImplemented

    def _class(self, kind: str) -> ast.ClassDef:
        found = self._script.find(kind)
        if not isinstance(found, ast.ClassDef):
            raise UnsupportedError(f"needs the class {kind}")
        return found

    def call(self, function: Any, arguments: Sequence[Any], named: Scope) -> Any:
        if isinstance(function, _Method):
            return self._enter(function.definition, [function.owner, *arguments], named)
        if isinstance(function, Module):
            return self.call(self.member(function, "forward"), arguments, named)
        if not isinstance(function, _Name):
            raise TypeError(f"it calls a {type(function).__name__}")
        if function.path in _BUILT_IN or function.path.startswith(_NAMESPACES):
            return plain.checked(self._operate(function.path, arguments, named))
        match self._script.find(function.path):
            case ast.FunctionDef() as definition:
                return self._enter(definition, arguments, named)
            case ast.ClassDef(bases=[ast.Name("NamedTuple")], body=body):
                record = Record(arguments)
                record.fields = [
                    ast.unparse(x.target) for x in body if isinstance(x, ast.AnnAssign)
                ]
                return record
        if function.path.endswith(".__new__"):  # As `with torch.no_grad()` makes its object.
            return Module(function.path.removesuffix(".__new__"), {})
        raise UnsupportedError(f"calls {function.path}")

    def _enter(self, definition: ast.FunctionDef, arguments: Sequence[Any], named: Scope) -> Any:
        names, defaults = [x.arg for x in definition.args.args], definition.args.defaults
        self._trace.budget.spend(len(names))
        scope = dict(zip(names, arguments, strict=False)) | named
        for name, default in zip(names[::-1], defaults[::-1], strict=False):
            if name not in scope:
                scope[name] = self._evaluate(default, {})
        self._depth += 1
        require_within("levels of calls in its code", self._depth, MAX_NESTING)
        self._run(definition.body, scope)
        self._depth -= 1
        return scope.get("return")

    def _operate(self, path: str, arguments: Sequence[Any], named: Scope) -> Any:
        name = path.rpartition(".")[2]
        self._trace.budget.spend(sum(len(x) for x in arguments if type(x) in (list, dict)) // 16)
        if name == "RaiseException":
            self.raised = self.raised or plain.CONTAINERS["str"](arguments[0])
            return None
        if name in plain.CONTAINERS:
            return plain.CONTAINERS[name](*arguments, **named)
        if name in plain.OPERATIONS and not any(isinstance(x, Tensor) for x in arguments):
            return plain.OPERATIONS[name](*arguments, **named)
        # NumPy would follow a list that holds another many times over.
        require_small_tree([*arguments, *named.values()], self._contents, plain.MAX_LENGTH)
        if name in OPERATIONS:
            target = named.pop("out", None)
            result = OPERATIONS[name](self._trace, *arguments, **named)
            return result if target is None else target.write(result)
        if not name.endswith("_") or name[:-1] not in OPERATIONS:
            raise UnsupportedError(f"uses the operation {path}")
        target, result = arguments[0], OPERATIONS[name[:-1]](self._trace, *arguments, **named)
        if name in _RESHAPING_IN_PLACE:
            return target.become(result)
        return target if result is target else target.write(result)

    def _contents(self, value: Any) -> Collection[Any]:
        self._trace.budget.spend()
        return contents(value)

    def _run(self, body: Sequence[ast.stmt], scope: Scope) -> None:
        """TorchScript is saved with one return in each function, at its end."""
        for statement in body:
            if "return" in scope:
                raise UnsupportedError("goes on after a return")
            self._trace.budget.spend()
            match statement:
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, self._evaluate(value, scope), scope)
                case ast.Return(value):
                    scope["return"] = value and self._evaluate(value, scope)
                case ast.Expr(value):
                    self._evaluate(value, scope)
                case ast.If(test, yes, no):
                    self._run(yes if self._truth(test, scope) else no, scope)
                case ast.For(target, ast.Call(ast.Name("range"), [count]), inner):
                    for index in range(self._evaluate(count, scope)):
                        self._assign(target, index, scope)
                        self._run(inner, scope)
                case ast.While(test, inner):
                    while self._truth(test, scope):
                        self._run(inner, scope)
                case ast.With(items, inner) if all(self._is_no_grad(x, scope) for x in items):
                    self._run(inner, scope)
                case ast.Pass():
                    pass
                case _:
                    raise UnsupportedError(
                        f"has a statement of the kind {type(statement).__name__}"
                    )

    def _is_no_grad(self, item: ast.withitem, scope: Scope) -> bool:
        manager = self._evaluate(item.context_expr, scope)
        return isinstance(manager, Module) and manager.kind.startswith("__torch__.torch.autograd.")

    def _truth(self, test: ast.expr, scope: Scope) -> bool:
        return bool(self._operate("bool", [self._evaluate(test, scope)], {}))

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        self._trace.budget.spend()
        match target:
            case ast.Name(name):
                scope[name] = value
            case ast.Tuple(targets):
                if isinstance(value, list | tuple) and len(value) != len(targets):
                    raise ValueError(f"it unpacks {len(value)} values into {len(targets)}")
                for index, each in enumerate(targets):
                    self._assign(each, value[index], scope)
            case ast.Attribute(owner, name):
                self._evaluate(owner, scope).attributes[name] = value
            case _:
                raise UnsupportedError(f"assigns to a {type(target).__name__}")

    def _evaluate(self, node: ast.expr, scope: Scope) -> Any:
        self._trace.budget.spend()

        def of(node: Any) -> Any:
            return self._evaluate(node, scope)

        match node:
            case ast.Constant(value) if isinstance(value, int | float | str | None):
                return plain.checked(value)
            case ast.Name(name):
                return scope[name] if name in scope else _NUMBERS.get(name, _Name(name))
            case ast.Attribute(owner, name):
                return self._attribute(of(owner), name)
            case ast.List(values) | ast.Tuple(values):
                kind: Callable[[Any], Any] = list if isinstance(node, ast.List) else tuple
                return plain.checked(kind(map(of, values)))
            case ast.Dict(keys, values):
                return plain.OPERATIONS["dict"](zip(map(of, keys), map(of, values), strict=True))
            case ast.Subscript(held, key):
                return plain.item(of(held), of(key))
            case ast.UnaryOp(ast.USub(), value):
                return -of(value)
            case ast.Call(ast.Name("annotate" | "unchecked_cast"), [kind_of, value]):
                converts = isinstance(kind_of, ast.Name) and kind_of.id in ("float", "int")
                return (
                    self._operate(ast.unparse(kind_of), [of(value)], {}) if converts else of(value)
                )
            case ast.Call(ast.Name("uninitialized")):
                return None
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name))]):
                return self._attribute(of(owner), name)
            case ast.Call(function, arguments, keywords):
                named = {str(each.arg): of(each.value) for each in keywords}
                return self.call(of(function), [*map(of, arguments)], named)
        raise UnsupportedError(f"has an expression of the kind {type(node).__name__}")

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, _Name):
            if owner.path == "CONSTANTS":
                return self._constants[int(name.removeprefix("c"))]
            return _Name(plain.checked(f"{owner.path}.{name}"))
        if isinstance(owner, Record):
            return owner[owner.fields.index(name)]
        if not isinstance(owner, Module) or (found := self.member(owner, name)) is NotImplemented:
            raise UnsupportedError(f"reads the attribute {name}")
        return found
