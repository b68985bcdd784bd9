"""Expressions in a normal form, so that all spellings of one formula come out alike."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

Coefficient: TypeAlias = Any  # A float or an array.
Bindings: TypeAlias = Mapping[str, Any]

_MAX_TERMS = 64


class Unsupported(ArithmeticError):
    """The result has no normal form."""


class Atom(str):
    """A variable, an unknown constant, or a function of an expression. A string sorts fast."""

    kind: str
    content: Any
    varies: bool  # Along the axes that `mean` reduces.


Monomial: TypeAlias = tuple[tuple[Atom, int], ...]


class Expr:
    """What the pattern of a formula computes with. It has `+`, `-`, `*`, `/` and `**`."""

    def __init__(self, terms: Iterable[tuple[Monomial, Coefficient]] = ()) -> None:
        summed: dict[Monomial, Coefficient] = {}
        for monomial, coefficient in terms:
            summed[monomial] = summed.get(monomial, 0.0) + coefficient
        self._terms = {m: summed[m] for m in sorted(summed) if _is_nonzero(summed[m])}
        if len(self._terms) > _MAX_TERMS:
            raise Unsupported

    def __add__(self, other: Expr | float) -> Expr:
        return Expr([*self._terms.items(), *as_expr(other)._terms.items()])

    def __mul__(self, other: Expr | float) -> Expr:
        theirs = as_expr(other)._terms.items()
        return Expr((_times(m, n), a * b) for m, a in self._terms.items() for n, b in theirs)

    def __pow__(self, exponent: float) -> Expr:
        if exponent in (1, 2, 3, 4):
            return functools.reduce(Expr.__mul__, [self] * int(exponent))
        if exponent in (0.5, -0.5):
            return sqrt(self) if exponent > 0 else rsqrt(self)
        # Only constants and roots divide: x * x / x is not x where that is 0.
        (monomial, coefficient), *others = self._terms.items() or [((), 0.0)]
        if exponent != -1 or others or any(atom.kind != "root" for atom, _ in monomial):
            raise Unsupported
        if not np.all(coefficient):
            raise Unsupported
        return Expr([(tuple((atom, -power) for atom, power in monomial), 1 / coefficient)])

    def __neg__(self) -> Expr:
        return self * -1.0

    def __sub__(self, other: Expr | float) -> Expr:
        return self + -as_expr(other)

    def __rsub__(self, other: float) -> Expr:
        return -self + other

    def __truediv__(self, other: Expr | float) -> Expr:
        return self * as_expr(other) ** -1

    def __rtruediv__(self, other: float) -> Expr:
        return self**-1 * other

    __radd__ = __add__
    __rmul__ = __mul__


def erf(x: Expr) -> Expr:
    """The error function."""
    return _odd("erf", x)


def tanh(x: Expr) -> Expr:
    """The hyperbolic tangent."""
    return _odd("tanh", x)


def sigmoid(x: Expr) -> Expr:
    """The logistic function."""
    return (tanh(x / 2) + 1) / 2


def sqrt(x: Expr | float) -> Expr:
    """The square root."""
    x = as_expr(x)
    known = [c for m, c in x._terms.items() if m and all(a.kind != "constant" for a, _ in m)]
    if (value := constant_of(x)) is not None and np.all(value >= 0):
        return as_expr(np.sqrt(value))
    if not known or any(map(np.ndim, known)):
        raise Unsupported
    scale = max(map(abs, known))
    return _apply("root", x / scale) * math.sqrt(scale)


def rsqrt(x: Expr) -> Expr:
    """One over the square root."""
    return sqrt(x) ** -1


def mean(x: Expr) -> Expr:
    """The mean along some axes, which are kept. All means of a formula have the same."""
    terms = []
    for monomial, coefficient in x._terms.items():
        if np.ndim(coefficient):
            raise Unsupported
        inner = tuple(factor for factor in monomial if factor[0].varies)
        outer = Expr([(tuple(factor for factor in monomial if not factor[0].varies), coefficient)])
        terms.append(outer * _apply("mean", Expr([(inner, 1.0)])) if inner else outer)
    return sum(terms, Expr())


def symbol(kind: str, key: str, content: Any) -> Expr:
    """A `variable` of a pattern, an unknown `constant` of one, or a `value` of a graph."""
    return _atom(kind, key, content, kind != "constant")


def as_expr(given: Expr | Coefficient) -> Expr:
    if isinstance(given, Expr):
        return given
    if isinstance(given, int | float):
        return Expr([((), float(given))])
    return Expr([((), float(np.ravel(given)[0]) if np.size(given) == 1 else given)])


def constant_of(x: Expr) -> Coefficient | None:
    return None if any(x._terms) else addend_of(x)


def addend_of(x: Expr) -> Coefficient:
    return x._terms.get((), 0.0)


def varies(x: Expr) -> bool:
    return any(atom.varies for monomial in x._terms for atom, _ in monomial)


def functions_in(x: Expr) -> set[str]:
    calls = [atom for m in x._terms for atom, _ in m if isinstance(atom.content, Expr)]
    return {kind for atom in calls for kind in (atom.kind, *functions_in(atom.content))}


def unify(pattern: Expr, x: Expr, bindings: Bindings, rtol: float) -> Iterator[Bindings]:
    """Each way to bind the variables and constants of `pattern` so that it is `x`."""
    return _unify_terms(list(pattern._terms.items()), x._terms, bindings, rtol)


def _unify_terms(
    wanted: list[tuple[Monomial, Coefficient]],
    terms: Mapping[Monomial, Coefficient],
    bindings: Bindings,
    rtol: float,
) -> Iterator[Bindings]:
    if not wanted or len(wanted) < len(terms):
        yield from [] if terms else [bindings]
        return
    (monomial, coefficient), *rest = wanted
    constants = [(atom.content, power) for atom, power in monomial if atom.kind == "constant"]
    factors = [factor for factor in monomial if factor[0].kind != "constant"]
    for candidate, actual in terms.items():
        others = {m: c for m, c in terms.items() if m is not candidate}
        for found in _unify_factors(factors, candidate, bindings, rtol):
            if (solved := _solve(coefficient, constants, actual, found, rtol)) is not None:
                yield from _unify_terms(rest, others, solved, rtol)
    if constants and (solved := _solve(coefficient, constants, 0.0, bindings, rtol)) is not None:
        yield from _unify_terms(rest, terms, solved, rtol)


def _unify_factors(
    wanted: list[tuple[Atom, int]], factors: Monomial, bindings: Bindings, rtol: float
) -> Iterator[Bindings]:
    if not wanted or len(wanted) != len(factors):
        yield from [] if wanted or factors else [bindings]
        return
    (atom, power), *rest = wanted
    for at, (candidate, actual) in enumerate(factors):
        for found in _unify_atom(atom, candidate, bindings, rtol) if power == actual else ():
            yield from _unify_factors(rest, factors[:at] + factors[at + 1 :], found, rtol)


def _unify_atom(wanted: Atom, atom: Atom, bindings: Bindings, rtol: float) -> Iterable[Bindings]:
    if (wanted.kind, atom.kind) == ("variable", "value"):
        is_free = bindings.get(wanted.content, atom.content) is atom.content
        return [{**bindings, wanted.content: atom.content}] if is_free else []
    return unify(wanted.content, atom.content, bindings, rtol) if wanted.kind == atom.kind else []


def _solve(
    factor: Coefficient,
    constants: list[tuple[str, int]],
    actual: Coefficient,
    bindings: Bindings,
    rtol: float,
) -> Bindings | None:
    """Bindings for which `factor` times the constants is `actual`."""
    factor = math.prod(
        (bindings[name] ** n for name, n in constants if name in bindings), start=factor
    )
    match [(name, power) for name, power in constants if name not in bindings]:
        case []:
            return bindings if np.all(abs(actual - factor) <= rtol * abs(factor)) else None
        case [(name, 1)] if np.all(factor):
            return {**bindings, name: actual / factor}
    return None


def _odd(kind: str, x: Expr) -> Expr:
    if constant_of(x) is not None:
        raise Unsupported
    leading = next(coefficient for monomial, coefficient in x._terms.items() if monomial)
    return -_apply(kind, -x) if np.all(leading < 0) else _apply(kind, x)


def _apply(kind: str, x: Expr) -> Expr:
    key = repr([(m, np.asarray(c).tobytes()) for m, c in x._terms.items()])
    return _atom(kind, key, x, kind != "mean" and varies(x))


def _atom(kind: str, key: str, content: Any, varies: bool) -> Expr:
    atom = Atom(f"{kind}({key})")
    atom.kind, atom.content, atom.varies = kind, content, varies
    return Expr([(((atom, 1),), 1.0)])


def _times(ours: Monomial, theirs: Monomial) -> Monomial:
    if not ours or not theirs:
        return ours or theirs
    powers = dict(ours)
    for atom, power in theirs:
        powers[atom] = powers.get(atom, 0) + power
    if not all(powers.values()):  # The quotient of a root and itself is NaN where that is 0.
        raise Unsupported
    return tuple(sorted(powers.items()))


def _is_nonzero(coefficient: Coefficient) -> bool:
    return coefficient != 0 if isinstance(coefficient, float) else bool(coefficient.any())
