"""Operations that move or reduce values within the rows of a float32 matrix. Matrices are given by their addresses.

A *group* is `size` neighbouring values. Indices are stored as floats.
"""

from numba import float32, float64

from corral.core.jit import subroutine
from corral.core.spaces import Array
from corral.kernels.elementwise import in_place
from corral.kernels.matrices import prefetch
from corral.kernels.memory import floats_at

_SHORT = 8  # a row with fewer values than this is not worth a vector loop

_fill = in_place(lambda _, value: (value,), arrays=1, numbers=1)
_copy = in_place(lambda _, source: (source,), arrays=2, numbers=0)
_add = in_place(lambda target, source: (target + source,), arrays=2, numbers=0)


@subroutine
def fill_zeros(out: int, count: int) -> None:
    _fill(count, (out,), (0.0,))


@subroutine
def copy_columns(out: int, out_width: int, source: int, width: int, length: int, step: int, rows: int) -> None:
    """out[row, j] = source[row, j * step], for j below `length`. A source of width 0 is the same in every row."""
    if length < _SHORT or step > 1 or step < 0:
        for j in range(length):
            for row in range(rows):
                value = floats_at(source + 4 * (row * width + j * step), 1)[0]
                floats_at(out + 4 * (row * out_width + j), 1)[0] = value
        return
    for row in range(rows):
        target, values = out + 4 * row * out_width, source + 4 * row * width
        if step:
            _copy(length, (target, values), ())
        else:
            _fill(length, (target,), (float64(floats_at(values, 1)[0]),))


@subroutine
def load_columns(out: int, out_width: int, table: int, width: int, length: int, rows: int, indices: Array) -> None:
    """out[row, j] = table[indices[row], j]. Shuffled rows miss the cache, so those after `rows` are asked for early."""
    for row in range(rows):
        target, values = out + 4 * row * out_width, table + 4 * indices[row] * width
        if length == 1:
            floats_at(target, 1)[0] = floats_at(values, 1)[0]
        else:
            _copy(length, (target, values), ())
        ahead = floats_at(table + 4 * indices[min(rows + row, len(indices) - 1)] * width, length)
        for j in range(0, length - 1, 16):
            prefetch(ahead, j)
        prefetch(ahead, length - 1)


@subroutine
def add_columns(out: int, out_width: int, source: int, width: int, length: int, step: int, rows: int) -> None:
    """out[row, j * step] += source[row, j]: the gradient of `copy_columns`."""
    if length < _SHORT or step > 1 or step < 0:
        for j in range(length):
            for row in range(rows):
                value = floats_at(source + 4 * (row * width + j), 1)[0]
                floats_at(out + 4 * (row * out_width + j * step), 1)[0] += value
        return
    for row in range(rows):
        target, values = out + 4 * row * out_width, source + 4 * row * width
        if step:
            _add(length, (target, values), ())
        else:
            floats_at(target, 1)[0] += total(floats_at(values, length))


@subroutine
def total(values: Array) -> float:
    result = float32(0)
    for i in range(len(values)):
        result += values[i]
    return result


@subroutine
def group_sums(out: int, source: int, size: int, groups: int) -> None:
    sums, values = floats_at(out, groups), floats_at(source, groups * size)
    if size >= _SHORT:
        for group in range(groups):
            sums[group] = total(floats_at(source + 4 * group * size, size))
        return
    fill_zeros(out, groups)
    for j in range(size):
        for group in range(groups):
            sums[group] += values[max(group * size + j, 0)]


@subroutine
def group_argmax(out: int, source: int, size: int, groups: int) -> None:
    """The index of each group's first largest value, or of a NaN."""
    for group in range(groups):
        values = floats_at(source + 4 * group * size, size)
        best, largest = 0, values[0]
        for j in range(1, size):
            is_better = (values[j] > largest) | (values[j] != values[j])
            best, largest = j if is_better else best, values[j] if is_better else largest
        floats_at(out, groups)[group] = best


@subroutine
def group_argsort(out: int, source: int, size: int, groups: int) -> None:
    """Each value's place is the count of those that come before it, which needs no branch. NaNs come first."""
    for group in range(groups):
        indices, values = floats_at(out + 4 * group * size, size), floats_at(source + 4 * group * size, size)
        for i in range(size):
            value, place = values[i], 0
            if value == value:
                for j in range(size):
                    place += (not values[j] >= value) | ((values[j] == value) & (j < i))
            else:
                for j in range(i):
                    place += values[j] != values[j]
            indices[place] = i


@subroutine
def group_pick(out: int, source: int, indices: int, size: int, picks: int, groups: int, reverse: bool) -> None:
    """out[g, k] = source[g, indices[g, k]] in each group g. In reverse, out[g, indices[g, k]] += source[g, k]."""
    target, values, chosen = floats_at(out, 0), floats_at(source, 0), floats_at(indices, 0)
    for k in range(picks):
        for group in range(groups):
            narrow = max(group * picks + k, 0)
            index = chosen[narrow]
            wide = max(group * size + (int(index) if 0 <= index < size else 0), 0)
            if reverse:
                target[wide] += values[narrow]
            else:
                target[narrow] = values[wide]
