"""Sorts the columns of act-order matrices by group, so that they can stay packed.

Act-order scatters each group's columns. Once they are sorted, a layer must take its input in the
same order, which the vector `<module>.input_order` gives. An MLP's down matrix needs none, because
the rows of its gate and up matrices are put in that order instead.

A matrix that is not named here keeps its columns, and so is expanded.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest

import numpy as np

from jaxinfer.checkpoints.safetensors.experts import Tensors
from jaxinfer.checkpoints.safetensors.int_tensors import IntTensor
from jaxinfer.checkpoints.tensors import CompositeTensor, StoredTensor
from jaxinfer.checkpoints.views import Joined, derived, joined
from jaxinfer.checkpoints.windows import Arrays
from jaxinfer.layers.formats import block_of
from jaxinfer.layers.spec import order_name

# The matrices of one module that a layer multiplies by one input, in one product.
_TOGETHER = (
    ("q_proj", "k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    *((leaf,) for leaf in ("o_proj", "q_b_proj", "in_proj", "out_proj", "down_proj")),
    *((f"fc{number}_latent_proj",) for number in (1, 2)),
)
_SIBLINGS = {f"{leaf}.weight": leaves for leaves in _TOGETHER for leaf in leaves}
_MOST_FETCHED = 512  # Each is a request to the hub. A dense model of 80 layers needs 480.


@dataclass(frozen=True)
class _Order(StoredTensor):
    """Each expert's order, end to end. A dense matrix counts as one expert."""

    sharing: tuple[tuple[IntTensor, ...], ...]  # For each, the matrices that must agree.

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        return tuple(one.groups for each in self.sharing for one in each if one.groups)

    def read(self) -> np.ndarray:
        return np.concatenate([_shared_order(each) for each in self.sharing]).astype(self.dtype)


@dataclass(frozen=True)
class _Permuted(CompositeTensor):
    """A matrix with its rows or its columns in the order of another's columns."""

    source: StoredTensor
    like: IntTensor
    axis: int

    @property
    def quantised_as(self) -> str | None:
        return self.source.quantised_as

    @property
    def packed_as(self) -> str | None:
        by_rows = self.axis == 0 and block_of(self.source.encoding)[0] == 1
        return self.source.packed_as if by_rows else None

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        return self.source.parts

    def packed_in(self, rows: slice, columns: slice) -> Arrays:
        order = self.like.column_order()[rows]
        return tuple(array[order] for array in self.source.packed_in(self.whole[0], columns))

    def values_in(self, rows: slice, columns: slice) -> np.ndarray:
        window = [rows, columns]
        order = self.like.column_order()[window[self.axis]]
        window[self.axis] = self.whole[self.axis]
        return self.source.values_in(*window).take(order, self.axis).astype(self.dtype, copy=False)


def sort_columns(tensors: Tensors) -> Tensors:
    """`tensors` have the layers' names. Only headers are read."""
    tensors = dict(tensors)
    # In reverse, so that an MLP's up comes before its down.
    for name in sorted(tensors, reverse=True):
        leaf = ".".join(name.split(".")[-2:])
        if name.startswith("model.layers.") and leaf in _SIBLINGS and _is_sortable(tensors[name]):
            module = name.removesuffix(leaf)
            if leaf == "down_proj.weight" and _can_fold(tensors, module):
                tensors |= _folded(tensors, module)
            elif leaf != "down_proj.weight" or not isinstance(tensors[name], Joined):
                names = (f"{module}{sibling}.weight" for sibling in _SIBLINGS[leaf])
                tensors |= _sorted({n: tensors[n] for n in names if n in tensors})
    return tensors


def check_orders(
    tensors: Mapping[str, StoredTensor],
    fetch: Callable[[Sequence[StoredTensor]], Mapping[str, np.ndarray] | None],
) -> bool:
    """Refuses now what reading the orders would, from the few small tensors that `fetch` gets.

    A MoE has too many, so every layer's first expert comes before any layer's second, and the
    rest wait for loading. If `fetch` gives None, they all do, and this returns False.
    """
    orders = {id(one): one for one in tensors.values() if isinstance(one, _Order)}.values()
    by_expert = chain.from_iterable(zip_longest(*(order.sharing for order in orders)))
    chosen: list[tuple[IntTensor, ...]] = []
    wanted: list[StoredTensor] = []
    for matrices in filter(None, by_expert):
        if len(wanted) + len(matrices) > _MOST_FETCHED:
            break
        chosen.append(matrices)
        wanted += [one.groups for one in matrices if one.groups]
    if (fetched := fetch(wanted)) is None:
        return False
    for matrices in chosen:
        _shared_order(matrices, fetched)
    return True


def _shared_order(
    matrices: Sequence[IntTensor], fetched: Mapping[str, np.ndarray] | None = None
) -> np.ndarray:
    first, *others = matrices
    order = first.column_order(fetched)
    for other in others:
        if not np.array_equal(other.column_order(fetched), order):
            raise other.fault(
                f"has another act-order than {first.name!r}, which is not supported, "
                "because one product computes both"
            )
    return order


def _is_sortable(tensor: StoredTensor) -> bool:
    return all(
        isinstance(one, IntTensor) and not one.packed_as and replace(one, is_sorted=True).packed_as
        for one in _experts(tensor)
    )


def _sorted(siblings: Tensors) -> Tensors:
    """Those without an order of their own, such as plain floats, take the others'."""
    own = {name: tensor for name, tensor in siblings.items() if _is_sortable(tensor)}
    first = next(iter(own.values()))
    if any(tensor.shape[1:] != first.shape[1:] for tensor in siblings.values()):
        return {}  # It is refused when shapes are checked.
    sharing = tuple(zip(*map(_int_experts, own.values()), strict=True))
    size = len(sharing) * first.shape[1]
    order = _Order((size,), np.dtype(np.float32), 0, first.path, first.offset, first.name, sharing)
    tensors: Tensors = {order_name(name): order for name in siblings}
    for name, tensor in siblings.items():
        tensors[name] = _in_order(tensor) if name in own else _permuted(tensor, first, 1)
    return tensors


def _can_fold(tensors: Tensors, mlp: str) -> bool:
    down, up = tensors[f"{mlp}down_proj.weight"], tensors.get(f"{mlp}up_proj.weight")
    if up is None or order_name(f"{mlp}up_proj.weight") not in tensors:
        return False
    heights = {_experts(one)[0].shape[0] for one in (up, tensors.get(f"{mlp}gate_proj.weight", up))}
    return heights == {down.shape[1]}


def _folded(tensors: Tensors, mlp: str) -> Tensors:
    down = tensors[f"{mlp}down_proj.weight"]
    folded, like = {f"{mlp}down_proj.weight": _in_order(down)}, _int_experts(down)[0]
    for part in ("gate_proj", "up_proj"):
        if matrix := tensors.get(name := f"{mlp}{part}.weight"):
            folded[name] = _permuted(matrix, down, 0)
        if bias := tensors.get(name := f"{mlp}{part}.bias"):
            folded[name] = derived(bias.shaped(down.shape[1:]), lambda b: b[like.column_order()])
    return folded


def _in_order(tensor: StoredTensor) -> StoredTensor:
    return _rejoined(tensor, [replace(one, is_sorted=True) for one in _int_experts(tensor)])


def _permuted(tensor: StoredTensor, like: StoredTensor, axis: int) -> StoredTensor:
    views = [
        _Permuted(one.shape, one.dtype, one.nbytes, one.path, one.offset, one.name, one, own, axis)
        for one, own in zip(_experts(tensor), _int_experts(like), strict=True)
    ]
    return _rejoined(tensor, views)


def _experts(tensor: StoredTensor) -> tuple[StoredTensor, ...]:
    return tensor.members if isinstance(tensor, Joined) else (tensor,)


def _int_experts(tensor: StoredTensor) -> list[IntTensor]:
    return [one for one in _experts(tensor) if isinstance(one, IntTensor)]


def _rejoined(old: StoredTensor, experts: Sequence[StoredTensor]) -> StoredTensor:
    return joined(experts) if isinstance(old, Joined) else experts[0]
