"""Marks what a model's parts launch with their layer and operator.

These marks are on only during a capture and inside timing windows, so other steps pay nothing.
collective_marks.py adds its own sites, most of which are kept on.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from .native import OPERATORS, Recorder
from .patching import Method, Patcher
from .tensor_names import UNASSIGNED, UNUSED, places_of

MARKS = "the layers of kernels"


class Site(NamedTuple):
    """A method of one object."""

    owner: Callable[[], Any]  # a weak reference
    method: str
    layer: int | None  # None keeps that of the site around it
    operator: str
    # These are marked only while it runs. If it is opaque to torch.compile, so are they.
    inner: Sequence[Site] = ()
    wrap: Callable[[Method], Method] | None = None  # for a mark that is not a layer's


def is_compiling_test() -> Callable[[], bool]:
    """A model that is not compiled may yet call a marked method from a helper that is."""
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return getattr(compiler, "is_dynamo_compiling", bool)


def sites_of(
    owner: Any, methods: Sequence[str], layer: int | None, operator: str, inner: Sequence[Site] = ()
) -> list[Site]:
    """For those of the methods that it has."""
    found = [method for method in methods if callable(getattr(owner, method, None))]
    return [Site(weakref.ref(owner), method, layer, operator, inner) for method in found]


def placed_modules(model: Any, prefix: str = "") -> Iterator[tuple[str, Any, int | None, str]]:
    """Each module of the text model once, with its name, layer and operator."""
    named = dict(model.named_modules(prefix=prefix, remove_duplicate=False))
    places = places_of(named)
    names: dict[int, list[str]] = {}
    for name, module in named.items():
        if places[name][1] != UNUSED:
            names.setdefault(id(module), []).append(name)
    for own in names.values():
        # A module may serve every layer, as a rotary embedding does, or two operators.
        layers, operators = ({places[name][part] for name in own} for part in (0, 1))
        layer, operator = places[own[0]]
        yield (
            own[0],
            named[own[0]],
            layer if len(layers) == 1 else None,
            operator if len(operators) == 1 else UNASSIGNED,
        )


class _Wrapped(NamedTuple):
    site: Site
    wrapper: Callable[[], Any]  # a weak reference, since it holds the owner
    was_own: bool  # The object had the method in its own dictionary.


def _place(site: Site) -> tuple[int, str]:
    return id(site.owner()), site.method


def _put(owner: Any, name: str, method: Method | None) -> None:
    """None removes it. An object's own `__setattr__` is passed by."""
    if isinstance(owner, type):
        setattr(owner, name, method) if method else delattr(owner, name)
    elif method is None:
        del vars(owner)[name]
    else:
        vars(owner)[name] = method


class Marks:
    def __init__(self, native: Recorder, patcher: Patcher) -> None:
        self._native, self._patcher = native, patcher
        self.sees_launches = "NSYS_PROFILING_SESSION_ID" not in os.environ
        # Only the recorder's own GPU records can carry a layer's.
        self.are_wanted = self.sees_launches and os.environ.get("GPUPROBE_TIMING") != "off"
        self.in_windows: Sequence[Site] = ()
        self.window_is_open = False
        self._for_window: list[_Wrapped] = []
        self._kept: list[_Wrapped] = []

    def keep(self, sites: Sequence[Site]) -> None:
        """In place of those that were kept before. These are on in every step."""
        if [_place(site) for site in sites] != [_place(kept.site) for kept in self._kept]:
            self._unwrap(self._kept)
            self._wrap(sites, self._kept)

    def switch_window(self) -> None:
        self.window_is_open = not self.window_is_open
        self._unwrap(self._for_window)
        if self.window_is_open:
            self._patcher.attempt(MARKS, self._wrap, self.in_windows, self._for_window)

    @contextmanager
    def at(self, sites: Sequence[Site]) -> Iterator[None]:
        wrapped: list[_Wrapped] = []
        self._patcher.attempt(MARKS, self._wrap, sites, wrapped)
        try:
            yield
        finally:
            self._unwrap(wrapped)

    def _wrap(self, sites: Sequence[Site], wrapped: list[_Wrapped]) -> None:
        for site in sites:
            if (owner := site.owner()) is not None:
                # On the object: its class may serve a draft model too.
                own, original = vars(owner), getattr(owner, site.method)
                wrapper = site.wrap(original) if site.wrap else self._wrapper(original, site)
                # Engines read a library's signatures, to learn which arguments it takes.
                wrapper.__wrapped__ = original  # type: ignore[attr-defined]
                wrapped.append(_Wrapped(site, weakref.ref(wrapper), site.method in own))
                _put(owner, site.method, wrapper)

    def _unwrap(self, wrapped: list[_Wrapped]) -> None:
        """If something else has replaced a method meanwhile, that stays."""
        while wrapped:
            site, reference, was_own = wrapped.pop()
            own, wrapper = getattr(site.owner(), "__dict__", {}), reference()
            if wrapper is not None and own.get(site.method) is wrapper:
                _put(site.owner(), site.method, own[site.method].__wrapped__ if was_own else None)

    def _wrapper(self, original: Method, site: Site) -> Method:
        begin, end = self._native.begin_mark, self._native.end_mark
        layer = -1 if site.layer is None else site.layer
        operator, inner, at = OPERATORS.index(site.operator), site.inner, self.at
        is_compiling = is_compiling_test()

        def marked(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            begin(layer, operator)
            try:
                if not inner:
                    return original(*args, **kwargs)
                with at(inner):
                    return original(*args, **kwargs)
            finally:
                end()

        return marked
