"""Importing this speeds up Mosaic's inference of layouts, which is half of a kernel's lowering.

Its search goes over all of a kernel's constraints again after each guess. Most values have nothing
to do with each other, so here it searches one connected group of them at a time.
"""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from jax.experimental.mosaic.gpu import constraints, layout_inference
from scipy.cluster.hierarchy import DisjointSet

_constraints: Any = constraints  # mypy may see a jax that is too old to lower the kernels.
_inference: Any = layout_inference


def _by_group(
    find: Callable[..., Any], unknowns: Sequence[Any], system: Any, *, fuel: int, **options: Any
) -> tuple[Any, int]:
    system, solution = _constraints.reduce(system), dict[Any, Any]()
    if isinstance(system, _constraints.Unsatisfiable):
        return system, fuel
    for own, rules in _groups([one for one in unknowns if one not in system.assignments], system):
        found, fuel = find(own, _constraints.ConstraintSystem({}, rules), fuel=fuel, **options)
        if isinstance(found, _constraints.Unsatisfiable):
            return found, fuel
        solution |= found
    return system.assignments | solution, fuel


def _groups(unknowns: list[Any], system: Any) -> list[tuple[list[Any], list[Any]]]:
    """Each has its variables and its constraints in their first order, which guides the search."""
    mentioned = [_constraints.ConstraintSystem({}, [one]).unknowns() for one in system.constraints]
    sets = DisjointSet(unknowns)
    for first, *others in mentioned:
        for other in others:
            sets.merge(first, other)
    groups: dict[Any, tuple[list[Any], list[Any]]] = {sets[one]: ([], []) for one in unknowns}
    for variable in unknowns:
        groups[sets[variable]][0].append(variable)
    for constraint, (first, *_) in zip(system.constraints, mentioned, strict=True):
        groups[sets[first]][1].append(constraint)
    return list(groups.values())


def _equal_variables(system: Any) -> dict[Any, list[Any]]:
    """Mosaic's own compares every pair in a group, to leave each variable out of its own list."""
    sets = DisjointSet()
    for one in system.constraints:
        if isinstance(one, _constraints.Equals):
            pair = one.lhs, one.rhs
            if all(isinstance(side, _constraints.Variable) for side in pair):
                for side in pair:
                    sets.add(side)
                sets.merge(*pair)
    groups: dict[Any, list[Any]] = {}
    for variable in sets:
        groups.setdefault(sets[variable], []).append(variable)
    return {variable: group for group in groups.values() for variable in group}


def _install() -> None:
    # The search calls itself by name, so a copy of it gets globals in which that name is the copy.
    name, scope = "find_assignments_for", dict(vars(_inference))
    scope[name] = types.FunctionType(scope[name].__code__, scope)
    _inference.find_assignments_for = functools.partial(_by_group, scope[name])
    _constraints.compute_transitively_equal_vars = _equal_variables


_install()
