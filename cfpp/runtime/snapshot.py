"""Copying a model together with all that it reads, so that later changes cannot reach it.

In a notebook, loop variables move on, dicts are edited and modules are trained further. A world is
computed long after it is made, so it must hold its own copy of them.

`copy.deepcopy` stops at functions and classes, and `cloudpickle` at whatever can be imported. So
this is a pickler that follows the user's code, and hands everything else over ready-made.
"""

import abc
import builtins
import copy
import dis
import functools
import io
import pickle
import site
import sys
import sysconfig
import types
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions.constraints import Constraint

T = TypeVar("T")
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib"))
_PLAIN = (type(None), bool, int, float, str, bytes, tuple, list, dict, set, frozenset)
# Library objects that may hold the user's functions, so that the pickler must look inside.
_HOLDERS = (
    functools.partial,
    types.SimpleNamespace,
    OrderedDict,
    defaultdict,
    types.MethodType,
    WeakKeyDictionary,
)
_OPEN_PACKAGES = ("torch.nn", "torch.distributions", "pyro")
_OPEN_CFPP = ("cfpp.structure.spec", "cfpp.runtime.opaque", "cfpp.handlers", "cfpp.noise")
_MODULE_BASICS = ("__name__", "__package__", "__spec__", "__file__")
_IMPORTED = "imported as "  # before a module's name, in the namespace of a copied function
_COPY_ERRORS = (TypeError, ValueError, RuntimeError, AttributeError, pickle.PickleError)
_LRU_CACHE = type(functools.cache(abs))


def _is_users(module_name: str | None) -> bool:
    """Whether a module is the user's own, and not Python's, cfpp's or an installed package's."""
    package = (module_name or "").partition(".")[0]
    if package in ("cfpp", "torch", "pyro") or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == "__main__" or not file.startswith(_INSTALLED)


def _is_copied_class(cls: type) -> bool:
    """Enums, exceptions and constraints are told apart by identity, so they stay as they are."""
    plain_metaclass = type(cls) in (type, abc.ABCMeta) or type(cls).__module__.startswith(
        ("pyro", "torch.autograd")
    )
    by_identity = issubclass(cls, BaseException | Constraint)
    return _is_users(cls.__module__) and plain_metaclass and not by_identity


def _is_method_of_data(value: Any) -> bool:
    """Such as the `get` of a dict."""
    is_builtin = isinstance(value, types.BuiltinMethodType)
    return is_builtin and isinstance(value.__self__, dict | list | set | np.ndarray | Tensor)


def _wraps_a_function(value: Any) -> bool:
    """Whether a library's object holds a function of the user's, as `np.vectorize` does."""
    held = getattr(value, "__dict__", {}).values()
    functions = (part for part in held if isinstance(part, types.FunctionType))
    return any(_is_users(function.__globals__.get("__name__")) for function in functions)


def _can_be_reduced(value: Any) -> bool:
    """Some objects refuse to be pickled, as a module under `weight_norm` does."""
    try:
        value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    except _COPY_ERRORS:
        return False
    return True


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _operands(function: types.FunctionType, *opnames: str) -> set[str]:
    instructions = (i for code in _codes(function.__code__) for i in dis.get_instructions(code))
    return {i.argval for i in instructions if i.opname in opnames}


def _global_names(function: types.FunctionType) -> set[str]:
    names = _operands(function, "LOAD_GLOBAL", "LOAD_NAME")
    return set(function.__globals__) if names & {"globals", "eval", "exec"} else names


def _import(
    name: str, caller: Any = None, local: Any = None, names: Any = (), level: int = 0
) -> Any:
    """`__import__` for copied functions, which get the copies of the user's modules."""
    copied = None if level or not caller else caller.get(_IMPORTED + name)
    is_whole = names or "." not in name
    return copied if copied and is_whole else __import__(name, caller, local, names, level)


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _deep_copy_or_same(value: Any) -> Any:
    try:
        if isinstance(value, pd.Series | pd.DataFrame):  # whose own copies share the cells' lists
            return pickle.loads(pickle.dumps(value))
        return copy.deepcopy(value)
    except _COPY_ERRORS:
        return value  # such as a lock, a file or a connection


class _Ready:
    """Holds something that goes into the copy as it is."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _set_attributes(target: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)
    if isinstance(target, type):
        abc.update_abstractmethods(target)


def _fill_function(function: types.FunctionType, state: tuple[dict, dict]) -> None:
    attributes, global_values = state
    _set_attributes(function, attributes)
    function.__globals__.update(global_values)


def _new_cell() -> types.CellType:
    return types.CellType()


class _Copier(pickle.Pickler):
    """Pickles the structure of the user's objects. `ready` holds the leaves, copied or not."""

    def __init__(self, file: io.BytesIO, names: set[str]) -> None:
        """Of a module, it copies the attributes in `names`, which grows with the code it meets."""
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.ready: list[Any] = []
        self.names, self.met_a_module = names, False
        self._places: dict[int, tuple[Any, int]] = {}  # by the original's id, which is kept alive
        self._namespaces: dict[int, dict[str, Any]] = {}  # the functions of a module share one

    def persistent_id(self, value: Any) -> int | None:
        if id(value) not in self._places:
            if type(value) in _PLAIN or self._looks_inside(value):
                return None
            self._places[id(value)] = value, len(self.ready)
            self.ready.append(self._leaf(value))
        return self._places[id(value)][1]

    @staticmethod
    def _looks_inside(value: Any) -> bool:
        if isinstance(value, types.FunctionType):
            if _is_users(value.__globals__.get("__name__")):
                return True
            home = sys.modules.get(value.__module__)
            is_public = getattr(home, value.__name__, None) is value
            # A library's decorator may have wrapped the user's function.
            return bool(value.__closure__) and (_is_users(value.__module__) or not is_public)
        if isinstance(value, type):
            return _is_copied_class(value)
        if isinstance(value, types.ModuleType):
            return _is_users(value.__name__)
        if isinstance(value, _Ready | Tensor | Constraint | torch.jit.ScriptModule):
            return False
        if isinstance(
            value, (*_HOLDERS, types.CellType, property, staticmethod, classmethod)
        ) or _is_method_of_data(value):
            return True
        module = type(value).__module__
        is_open = module.startswith((*_OPEN_PACKAGES, *_OPEN_CFPP)) and hasattr(value, "__dict__")
        is_users = _is_users(module) or _wraps_a_function(value)
        return (is_users or (is_open and not _is_param_store(value))) and _can_be_reduced(value)

    @staticmethod
    def _leaf(value: Any) -> Any:
        if isinstance(value, _Ready):
            return value.value
        if isinstance(value, torch.nn.Parameter) and not torch.nn.parameter.is_lazy(value):
            return torch.nn.Parameter(value.detach().clone(), value.requires_grad)
        if isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value):
            return value.detach().clone()
        is_fixed = (
            isinstance(value, np.ndarray) and not value.flags.writeable and value.base is None
        )
        is_ours = type(value).__module__.startswith("cfpp")  # a world or a fit, which never change
        if is_fixed or is_ours or isinstance(value, Constraint) or _is_param_store(value):
            return value
        return _deep_copy_or_same(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            slots = {k: v for k, v in vars(value).items() if k == "__slots__"}
            made_anew = {
                "__dict__",
                "__weakref__",
                "_abc_impl",
                "__abstractmethods__",
                "_backward_cls",
                *slots,
            }
            attributes = {
                name: part
                for name, part in vars(value).items()
                if name not in made_anew and not isinstance(part, types.MemberDescriptorType)
            }
            attributes["__qualname__"] = value.__qualname__
            return _built(type(value), (value.__name__, value.__bases__, slots), attributes)
        if isinstance(value, types.CellType):
            is_empty = value == types.CellType()
            return _built(_new_cell, (), {} if is_empty else {"cell_contents": value.cell_contents})
        if isinstance(value, types.ModuleType):
            self.met_a_module = True
            wanted = {k: v for k, v in vars(value).items() if k in self.names and k[:2] != "__"}
            return _built(_module_like, (_Ready(value),), wanted)
        if isinstance(value, WeakKeyDictionary):  # as inside `singledispatch`
            return WeakKeyDictionary, (dict(value),)
        if isinstance(value, _LRU_CACHE):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, types.MethodType):
            return types.MethodType, (value.__func__, value.__self__)
        if isinstance(value, property):
            return property, (value.fget, value.fset, value.fdel)
        if isinstance(value, staticmethod | classmethod):
            return type(value), (value.__func__,)
        return NotImplemented

    def _function(self, function: types.FunctionType) -> Any:
        original = namespace = function.__globals__
        used = {}
        if _is_users(original.get("__name__")):
            basics = {name: original[name] for name in _MODULE_BASICS if name in original}
            basics["__builtins__"] = vars(builtins) | {"__import__": _import}
            namespace = self._namespaces.setdefault(id(original), basics)
            self.names.update(*(code.co_names for code in _codes(function.__code__)))
            names = (_global_names(function) & original.keys()) - basics.keys()
            used = {name: original[name] for name in names}
            imported = filter(_is_users, _operands(function, "IMPORT_NAME") & sys.modules.keys())
            used |= {_IMPORTED + name: sys.modules[name] for name in imported}
        names_kept = ("__defaults__", "__kwdefaults__", "__qualname__", "__module__", "__dict__")
        attributes = {name: getattr(function, name) for name in names_kept}
        parts = _Ready(function.__code__), _Ready(namespace), function.__name__, None
        arguments = *parts, function.__closure__
        return types.FunctionType, arguments, (attributes, used), None, None, _fill_function


def _built(make: Any, arguments: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    """For pickle: made first and filled in afterwards, so that it may refer to itself."""
    return make, arguments, attributes, None, None, _set_attributes


def _is_param_store(value: Any) -> bool:
    return type(value).__name__ == "ParamStoreDict"


def _module_like(module: types.ModuleType) -> types.ModuleType:
    like = types.ModuleType(module.__name__)
    vars(like).update(vars(module))
    return like


def snapshot(value: T) -> T:
    """A copy of a model, a rule or a distribution, with everything that its code can read.

    What cannot be copied, such as an open file, is shared with the original.
    """
    names: set[str] = set()
    with torch.inference_mode(False):
        while True:  # code that is met later may look up more in a module that was met earlier
            buffer, known = io.BytesIO(), len(names)
            copier = _Copier(buffer, names)
            copier.dump(value)
            if len(names) == known or not copier.met_a_module:
                break
        buffer.seek(0)

        class Reader(pickle.Unpickler):
            """Takes each leaf from the copier."""

            def persistent_load(self, place: int) -> Any:
                return copier.ready[place]

        return Reader(buffer).load()


def python_state(value: Any) -> bytes:
    """Bytes that change if anything but a tensor changes, among what a `snapshot` would copy."""
    buffer = io.BytesIO()
    copier = _Copier(buffer, set())
    copier.dump(value)
    for leaf in copier.ready:
        if not isinstance(leaf, Tensor) and not type(leaf).__module__.startswith("cfpp"):
            with warnings.catch_warnings(action="ignore"), suppress(*_COPY_ERRORS):
                buffer.write(pickle.dumps(leaf))  # such as a NumPy array, or an iterator
    return buffer.getvalue()
