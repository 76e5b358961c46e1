"""Look into what a caller passes: numbers, tensors of any framework, and batches of any form."""

from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


def to_numpy(value: Any) -> np.ndarray:
    """A tensor of any of the three frameworks, or anything array-like, as a NumPy array."""
    if hasattr(value, "asnumpy"):  # MXNet
        return value.asnumpy()
    if hasattr(value, "detach"):  # PyTorch
        value = value.detach().cpu()
        return (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    if hasattr(value, "numpy"):  # TensorFlow and Keras
        return np.asarray(value.numpy())
    if isinstance(value, list | tuple):
        return np.array([to_numpy(item) for item in value])
    return np.asarray(value)


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int, provided that it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number (an int), not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def numbers(values: Any, dtype: DTypeLike | None) -> np.ndarray:
    """`values` as an array, with floats cast to `dtype` unless it is None. It may not be a copy."""
    array = to_numpy(values)
    if hasattr(values, "columns") and array.dtype.kind not in "iufc":  # a DataFrame
        if others := [name for name, kind in values.dtypes.items() if kind.kind not in "biuf"]:
            raise TypeError(
                f"the data must be numbers, and the columns {others} are not. Leave them out, or "
                "encode them with pd.get_dummies."
            )
        if gaps := list(values.columns[values.isna().any()]):
            raise ValueError(f"the columns {gaps} have missing values: fill them, or drop rows")
        array = values.to_numpy(float)  # True and False become 1.0 and 0.0
    if array.dtype.kind in "OSU":
        raise TypeError(f"the data must be numbers, but an array holds {array.dtype} values")
    return np.asarray(array, dtype if array.dtype.kind == "f" else None, order="C")


def arguments(batch: Any) -> tuple[Any, ...]:
    """What a step is called with: a tuple's or a list's items, or else the batch itself."""
    return tuple(batch) if isinstance(batch, tuple | list) else (batch,)


def size_of(batch: Any) -> int:
    """The number of examples: the commonest length of the batch's parts, or the least of a tie."""
    parts = batch.values() if isinstance(batch, Mapping) else arguments(batch)
    sizes = [int(part.shape[0]) for part in parts if len(getattr(part, "shape", ()))]
    if not sizes:
        sizes = [_nested_size(part) for part in parts if isinstance(part, Sequence | Mapping)]
    if not sizes:
        raise TypeError(f"a batch must hold tensors with a row for each example, not {batch!r:.80}")
    return sizes[0] if len(set(sizes)) == 1 else Counter(sorted(sizes)).most_common(1)[0][0]


def _nested_size(part: Any) -> int:
    """Tensors of one length are several inputs. Any other list has an item for each example."""
    if isinstance(part, Mapping):
        return size_of(part)
    lengths = {tuple(getattr(item, "shape", ()))[:1] for item in part}
    return size_of(part) if len(part) > 1 and len(lengths) == 1 and all(lengths) else len(part)


def copy_of(batch: Any) -> Any:
    """A batch that stays as it is, whatever a step or a loader does to the original."""
    if type(batch) in (tuple, list):
        return type(batch)(map(copy_of, batch))
    if type(batch) is dict:
        return {name: copy_of(part) for name, part in batch.items()}
    copy = getattr(batch, "clone", None) or getattr(batch, "copy", None)
    return copy() if copy else batch  # TensorFlow's tensors cannot be changed
