"""Each op against XLA's own result, with random attributes, types and layouts of its operands.

A generator adds one case to a program. GRAPHREWRITE_SEEDS says how many programs each one fills.
"""

import math
import os

import numpy as np
import pytest

pytest.importorskip("jaxlib")

from tests.support.stablehlo import DTYPES, Free, Program, array, tensor_type

SEEDS = range(int(os.environ.get("GRAPHREWRITE_SEEDS", "1")))
FLOATS = ("f32", "f32", "f64", "f16", "bf16")
SIGNED = ("i32", "i64", "i8", "i16")
INTEGERS = (*SIGNED, "ui8", "ui16", "ui32", "ui64")
ANY = ("f32", "f32", "f32", "i32", "i32", "i1", "bf16", "f64", "ui8", "i64", "ui32")
NUMBERS = tuple(element for element in ANY if element != "i1")
GENERATORS = {}


def cases(count):
    def register(generator):
        GENERATORS[generator] = count
        return generator

    return register


def edges(element, *, nan=True):
    """The values at which implementations differ."""
    if element == "i1":
        return np.array([False, True])
    if element in INTEGERS:
        info = np.iinfo(DTYPES[element])
        numbers = [0, 1, 2, 3, 7, info.bits - 1, info.bits, info.max, info.min]
        return np.array(numbers + [-1, -2, -7] * (element in SIGNED), DTYPES[element])
    numbers = [0, 0.25, 0.5, 1, 1.5, 2.5, 3, 300.75, np.inf]
    return np.array(
        [*numbers, *np.negative(numbers, dtype=float), *[np.nan] * nan], DTYPES[element]
    )


def pairs(p, element, **options):
    values = edges(element, **options)
    return [p.argument(grid, element) for grid in np.meshgrid(values, values)]


def from_edges(p, **options):
    return lambda shape, element: p.random.choice(edges(element, **options), shape)


def like(size, source):
    return Free(size) if isinstance(source, Free) else size


def matrix(rows):
    return f"dense<{[list(row) for row in rows] or ''}> : {tensor_type([len(rows), 2], 'i64')}"


@cases(1)
def unary_ops(p):
    floats = """abs cbrt ceil cosine exponential exponential_minus_one floor log log_plus_one
        logistic negate round_nearest_afz round_nearest_even rsqrt sign sine sqrt tan tanh"""
    for element in ("f32", p.pick("f64", "f16", "bf16")):
        x = p.argument([*edges(element), 0.49999997, 1e-3], element)
        p.returns(*(p.op(name, [x]) for name in floats.split()), p.op("is_finite", [x], None, "i1"))
    for element in ("i32", p.pick(*INTEGERS)):
        names = [
            "negate",
            "not",
            "popcnt",
            "count_leading_zeros",
            *["abs", "sign"] * (element in SIGNED),
        ]
        x = p.argument(edges(element), element)
        p.returns(*(p.op(name, [x]) for name in names))


@cases(1)
def binary_ops(p):
    arithmetic = ["add", "subtract", "multiply", "divide", "remainder"]
    bits = ["and", "or", "xor", "shift_left", "shift_right_logical", "shift_right_arithmetic"]
    for element in ("f32", p.pick("f64", "f16", "bf16")):
        operands = pairs(p, element)
        p.returns(*(p.op(name, operands) for name in (*arithmetic, "atan2", "power")))
        operands = pairs(p, element, nan=False)  # XLA's CPU backend drops some NaNs here.
        p.returns(p.op("maximum", operands), p.op("minimum", operands))
    for element in ("i32", p.pick(*INTEGERS), p.pick(*INTEGERS)):
        operands = pairs(p, element)
        p.returns(*(p.op(name, operands) for name in (*arithmetic, *bits, "maximum", "minimum")))
        small = [p.argument(p.values([40], element), element) for _ in range(2)]
        p.returns(p.op("power" if element != "ui64" else "add", small))
    operands = pairs(p, "i1")
    p.returns(
        *(p.op(name, operands) for name in ("and", "or", "xor", "maximum", "minimum", "multiply"))
    )


@cases(5)
def comparisons(p):
    element = p.pick("f32", "i1", *FLOATS, *INTEGERS)
    operands = pairs(p, element)
    for kind in (None, "TOTALORDER") if element in FLOATS else (None,):
        p.returns(*(p.compare(d, *operands, kind) for d in ("EQ", "NE", "LT", "LE", "GT", "GE")))


@cases(3)
def conversions(p):
    for source in ("f32", p.pick("i1", *FLOATS, *INTEGERS)):
        large = [2.0**31, -(2.0**31) - 256, 2.0**32, 2.0**63, 2.0**64] * (source in ("f32", "f64"))
        x = p.argument([*edges(source), *large] if large else edges(source), source)
        p.returns(*(p.op("convert", [x], None, p.pick("i1", *FLOATS, *INTEGERS)) for _ in range(5)))
    x = p.tensor([3, 2], "f32")
    p.returns(p.op("bitcast_convert", [x], None, "ui32"), p.op("bitcast_convert", [x], [3], "i64"))
    p.returns(p.op("bitcast_convert", [x], [3, 2, 4], "i8"))
    x = p.argument([*edges("f32"), *p.random.normal(size=40) * np.logspace(-8, 8, 40)], "f32")
    bits = f"exponent_bits = {p.integer(3, 8)} : i32, mantissa_bits = {p.integer(1, 23)} : i32"
    p.returns(p.op("reduce_precision", [x], attrs=bits))


@cases(6)
def chains_of_views(p):
    """Elementwise ops, reshapes and reverses on top of each other's layouts."""
    element = p.pick(*NUMBERS)
    x = p.tensor(p.shape(p.integer(0, 4)), element)
    for _ in range(6):
        rank, other = len(x.shape), p.tensor(x.shape, element)
        match p.pick(
            "add", "select", "clamp", "reshape", "ones", "transpose", "grow", "reverse", "join"
        ):
            case "add":
                x = p.op(p.pick("add", "maximum", "subtract"), p.pick([x, other], [other, x]))
            case "select":
                x = p.op("select", [p.tensor(p.pick((), x.shape), "i1"), x, other])
            case "clamp":
                x = p.op("clamp", [p.tensor(p.pick((), x.shape), element), x, other])
            case "reshape":
                x = p.op("reshape", [x], [x.shape[axis] for axis in p.order(rank)])
            case "ones":
                sizes = [n for n in x.shape if n != 1]
                sizes.insert(p.integer(0, len(sizes)), 1)
                x = p.op("reshape", [x], sizes)
            case "transpose":
                x = p.transpose(x, p.order(rank))
            case "grow" if rank < 4:
                axes, shape = p.order(rank + 1)[:rank], p.shape(rank + 1)
                for axis, size in zip(axes, x.shape, strict=True):
                    shape[axis] = size if size != 1 else shape[axis]
                x = p.broadcast(x, shape, axes)
            case "reverse":
                axes = p.order(rank)[: p.integer(0, rank)]
                x = p.op("reverse", [x], attrs=f"dimensions = {array(axes)}")
            case "join" if rank:
                axis = p.integer(0, rank - 1)
                shape = [n * (1 + (at == axis)) for at, n in enumerate(x.shape)]
                x = p.op("concatenate", [x, other], shape, attrs=f"dimension = {axis} : i64")
    p.returns(x)


@cases(12)
def slices_and_pads(p):
    element, shape = p.pick(*ANY), [n + 1 for n in p.shape(p.integer(1, 3))]
    x, index = p.tensor(shape, element), p.pick("i32", "i32", "i64", "ui8", "i8")
    starts = [p.integer(0, n - 1) for n in shape]
    limits = [p.integer(start, n) for start, n in zip(starts, shape, strict=True)]
    steps = [p.pick(1, 1, 2, 3) for _ in shape]
    attrs = f"start_indices = {array(starts)}, limit_indices = {array(limits)}"
    attrs += f", strides = {array(steps)}"
    p.returns(p.op("slice", [x], list(map(len, map(range, starts, limits, steps))), attrs=attrs))

    sizes, starts = (
        [p.pick(1, n, p.integer(1, n)) for n in shape],
        [p.tensor((), index) for _ in shape],
    )
    p.returns(p.op("dynamic_slice", [x, *starts], sizes, element, f"slice_sizes = {array(sizes)}"))
    p.returns(p.op("dynamic_update_slice", [x, p.tensor(sizes, element), *starts], shape, element))

    lows, highs, gaps = ([p.integer(least, 2) for _ in shape] for least in (-1, -1, 0))
    sizes = [
        a + b + n + gap * (n - 1) for a, b, gap, n in zip(lows, highs, gaps, shape, strict=True)
    ]
    attrs = f"edge_padding_low = {array(lows)}, edge_padding_high = {array(highs)}"
    attrs += f", interior_padding = {array(gaps)}"
    p.returns(p.op("pad", [x, p.tensor((), element)], sizes, attrs=attrs))
    axis = f"iota_dimension = {p.integer(0, len(shape))} : i64"
    p.returns(p.op("iota", [], [*shape, 70], p.pick(*NUMBERS), axis))


@cases(20)
def products(p):
    element, result = p.pick(
        *[("f32", "f32")] * 4, ("i8", "i32"), ("bf16", "f32"), ("f64", "f64"), ("ui8", "ui8")
    )
    batch, inner, *free = (p.shape(p.integer(0, 2), free=p.pick(0, 0, 1)) for _ in range(4))
    operands, numbers, shape = [], [], [*batch]
    for side, own in zip(("lhs", "rhs"), free, strict=True):
        sizes = batch + inner + own
        places = p.order(len(sizes))
        operands.append(p.tensor([sizes[places.index(at)] for at in range(len(sizes))], element))
        shape += [operands[-1].shape[at] for at in sorted(places[len(batch + inner) :])]
        numbers.append(f"{side}_batching_dimensions = {places[: len(batch)]}")
        numbers.append(f"{side}_contracting_dimensions = {places[len(batch) : len(batch + inner)]}")
    attrs = f"dot_dimension_numbers = #stablehlo.dot<{', '.join(numbers)}>"
    p.returns(p.op("dot_general", operands, shape, result, attrs))


@cases(24)
def convolutions(p):
    count, (element, result) = (
        p.pick(0, 1, 1, 2, 2, 2, 3),
        p.pick(*[("f32", "f32")] * 5, ("i8", "i32")),
    )
    if count == 3:
        element = result = "f32"
    groups, batches = p.pick((1, 1), (1, 1), (1, 1), (2, 1), (3, 1), (1, 2))
    kind = p.pick("plain", "plain", "same", "dilated", "transposed", "all")
    strides, spacings, dilations = (
        [p.integer(1, 3) if kind in kinds else 1 for _ in range(count)]
        for kinds in (("plain", "same", "all"), ("transposed", "all"), ("dilated", "all"))
    )
    kernel, is_free = [p.integer(1, 3) for _ in range(count)], p.pick(0, 0, 1)
    sizes, pads, outputs = [], [], []
    for k, stride, spacing, dilation in zip(kernel, strides, spacings, dilations, strict=True):
        extent = (k - 1) * dilation + 1
        size = extent + p.integer(2, 4)
        total = max(extent - 1 - (size - 1) % stride, 0)
        pad = (
            (total // 2, total - total // 2)
            if kind == "same"
            else (p.integer(-1, 3), p.integer(-1, 3))
        )
        if kind == "transposed" and k >= spacing and p.pick(0, 1):
            pad = (k - 1 - (k - spacing) // 2, spacing - 1 + (k - spacing) // 2)
        sizes.append(Free(size) if is_free else size)
        pads.append(pad)
        outputs.append(
            like(((size - 1) * spacing + 1 + sum(pad) - extent) // stride + 1, sizes[-1])
        )
    batch, depth, width = p.integer(1, 2), p.pick(1, 1, 2), p.integer(1, 2) * groups * batches
    batch = Free(batch) if batches == 1 and p.pick(0, 1) else batch
    layouts, shapes = [], []
    for letters, each in (
        ("bf", [like(batch * batches, batch), depth * groups, *sizes]),
        ("io", [depth, width, *kernel]),
        ("bf", [batch, width, *outputs]),
    ):
        order, names = p.order(count + 2), [*letters, *map(str, range(count))]
        layouts.append(f"[{', '.join(names[at] for at in order)}]")
        shapes.append([each[at] for at in order])
    reversal = ", ".join(p.pick("false", "false", "true") for _ in range(count))
    attrs = (
        f"dimension_numbers = #stablehlo.conv<{layouts[0]}x{layouts[1]}->{layouts[2]}>, "
        f"feature_group_count = {groups} : i64, batch_group_count = {batches} : i64"
    ) + (
        f", window_strides = {array(strides)}, padding = {matrix(pads)}, "
        f"lhs_dilation = {array(spacings)}, rhs_dilation = {array(dilations)}, "
        f"window_reversal = array<i1: {reversal}>"
    ) * bool(count)
    operands = [p.tensor(shape, element) for shape in shapes[:2]]
    p.returns(p.op("convolution", operands, shapes[2], result, attrs))


def reducer(p, element):
    """A function and its neutral element."""
    if element == "i1":
        name, neutral = p.pick(("or", False), ("and", True), ("xor", False))
    else:
        least, greatest = (f(edges(element, nan=False)) for f in (min, max))
        bitwise = [("or", 0), ("xor", 0)] * (element in INTEGERS)
        name, neutral = p.pick(
            ("add", 0),
            ("add", 0),
            ("multiply", 1),
            ("maximum", least),
            ("minimum", greatest),
            *bitwise,
        )
    return p.scalar_function([element] * 2, lambda *xs: p.op(name, xs)), p.constant(
        neutral, element
    )


def arg_reducer(p, element, direction):
    def build(x, i, y, j):
        takes_x = p.op("or", [p.compare(direction, x, y), p.compare("NE", x, x)])
        is_tie = p.op("and", [p.compare("EQ", x, y), p.compare("LT", i, j)])
        return p.op("select", [takes_x, x, y]), p.op(
            "select", [p.op("or", [takes_x, is_tie]), i, j]
        )

    return p.scalar_function([element, "i32"] * 2, build)


@cases(16)
def reductions(p):
    element, shape = (
        p.pick("f32", "f32", "i32", "i1", "f64", "ui8"),
        p.shape(p.integer(1, 4), free=p.pick(0, 1)),
    )
    axes = sorted(p.order(len(shape))[: p.integer(0, 2)])
    function, neutral = reducer(p, element)
    kept = [n for axis, n in enumerate(shape) if axis not in axes]
    p.returns(
        p.op(
            "reduce",
            [p.tensor(shape, element), neutral],
            kept,
            None,
            f"dimensions = {array(axes)}",
            [function],
        )
    )


@cases(10)
def arg_extrema(p):
    element, direction = p.pick("f32", "f32", "i32", "bf16"), p.pick("GT", "LT")
    shape = [n + 1 for n in p.shape(p.integer(1, 3))]
    axis = p.integer(0, len(shape) - 1)
    initial = (min if direction == "GT" else max)(edges(element, nan=False))
    operands = [
        p.tensor(shape, element, from_edges(p)),
        p.op("iota", [], shape, "i32", f"iota_dimension = {axis} : i64"),
        p.constant(initial, element),
        p.constant(0, "i32"),
    ]
    types = [(shape[:axis] + shape[axis + 1 :], each) for each in (element, "i32")]
    p.returns(
        *p.ops(
            "reduce",
            operands,
            types,
            f"dimensions = {array([axis])}",
            [arg_reducer(p, element, direction)],
        )
    )


@cases(20)
def windows(p):
    element, kind = (
        p.pick("f32", "f32", "f32", "i32", "i1"),
        p.pick("pool", "pool", "cumulative", "any"),
    )
    shape = [n + 3 for n in p.shape(p.integer(1, 4))]
    rows = [[1, 1, 1, 1, 0, 0] for _ in shape]
    for axis in p.order(len(shape))[
        : 1 if kind == "cumulative" else p.integer(1, 3 if kind == "pool" else 2)
    ]:
        rates = [p.integer(1, 2) if kind == "any" else 1 for _ in range(2)]
        rows[axis] = [
            p.integer(1, 3 if rates[1] == 1 else 2),
            p.integer(1, 3),
            *rates,
            p.integer(0, 2),
            p.integer(0, 2),
        ]
        if kind == "cumulative":
            rows[axis] = [shape[axis], 1, 1, 1, *p.pick((shape[axis] - 1, 0), (0, shape[axis] - 1))]
        elif p.pick(0, 0, 1):
            shape[axis] = Free(shape[axis])
    sizes = [
        like(((n - 1) * spacing + 1 + low + high - (k - 1) * dilation - 1) // stride + 1, n)
        for n, (k, stride, spacing, dilation, low, high) in zip(shape, rows, strict=True)
    ]
    names = ("window_dimensions", "window_strides", "base_dilations", "window_dilations")
    attrs = "".join(
        f"{name} = {array([row[at] for row in rows])}, " for at, name in enumerate(names)
    )
    function, neutral = reducer(p, element)
    attrs += f"padding = {matrix([row[4:] for row in rows])}"
    p.returns(
        p.op("reduce_window", [p.tensor(shape, element), neutral], sizes, None, attrs, [function])
    )


@cases(4)
def windows_of_free_size(p):
    """A causal window, which is a cumulative reduction if it is as long as the axis."""
    x = p.tensor([Free(p.integer(2, 7)), 2])
    reach = p.op("subtract", [p.size(x, 0), p.constant(p.integer(0, 1), "i32")])
    before = p.op("subtract", [reach, p.constant(1, "i32")])
    pads = p.op("reshape", [p.vector([*p.pick((before, 0), (0, before)), 0, 0])], [2, 2])
    name, neutral = p.pick(("add", 0), ("maximum", -np.inf))
    function = f"@reducer{len(p.functions)}"
    p.functions.append(
        f"""func.func private {function}(%a: tensor<f32>, %b: tensor<f32>) -> tensor<f32> {{
          %c = stablehlo.{name} %a, %b : tensor<f32>
          return %c : tensor<f32>
        }}"""
    )
    operands = [x, p.constant(neutral, "f32"), p.vector([reach, 1]), *[p.vector([1, 1])] * 3, pads]
    attrs = 'call_target_name = "stablehlo.dynamic_reduce_window", api_version = 2 : i32'
    attrs += f", called_computations = [{function}]"
    p.returns(p.op("custom_call", operands, x.shape, "f32", attrs))


@cases(4)
def pool_gradients(p):
    shape = [n + 2 for n in p.shape(2)]
    sizes, strides, pads = (
        p.shape(2),
        p.shape(2),
        [(p.integer(0, 1), p.integer(0, 1)) for _ in shape],
    )
    sizes = [min(k + 1, 3) for k in sizes]
    counts = [
        (n + sum(pad) - k) // step + 1
        for n, k, step, pad in zip(shape, sizes, strides, pads, strict=True)
    ]
    direction = p.pick("GE", "LE")
    regions = [
        p.scalar_function(["f32"] * 2, build)
        for build in (lambda *xs: p.compare(direction, *xs), lambda *xs: p.op("add", xs))
    ]
    attrs = f"window_dimensions = {array(sizes)}, window_strides = {array(strides)}"
    attrs += f", padding = {matrix(pads)}"
    operands = [p.tensor(shape), p.tensor(counts), p.constant(0, "f32")]
    p.returns(p.op("select_and_scatter", operands, shape, None, attrs, regions))


def indexing(p):
    """An operand's shape, indices, the windows' sizes and shape, and the dimension numbers."""
    shape, grid = [n + 1 for n in p.shape(p.integer(1, 4))], p.shape(p.integer(0, 2))
    axes = p.order(len(shape))
    batching = [axes.pop()] if grid and len(axes) > 1 and p.pick(0, 1) else []
    theirs = [p.integer(0, len(grid) - 1) for _ in batching]
    for ours, axis in zip(batching, theirs, strict=True):
        grid[axis] = shape[ours]
    indexed = axes[: p.integer(1, len(axes))]
    sizes = [
        1 if axis in batching else p.pick(1, n, p.integer(1, n)) for axis, n in enumerate(shape)
    ]
    collapsed = [axis for axis in sorted(axes) if sizes[axis] == 1 and p.pick(0, 1)]
    window = [n for axis, n in enumerate(sizes) if axis not in collapsed + batching]
    offsets, result = sorted(p.order(len(grid + window))[: len(window)]), list(grid)
    for axis, size in zip(offsets, window, strict=True):
        result.insert(axis, size)
    at = p.integer(0, len(grid))
    is_implicit = at == len(grid) and len(indexed) == 1 and p.pick(0, 1)
    index_shape = grid if is_implicit else [*grid[:at], len(indexed), *grid[at:]]
    indices = p.tensor(
        index_shape, p.pick("i32", "i32", "i64", "ui8"), lambda s, _: p.random.integers(-1, 4, s)
    )
    return (
        shape,
        indices,
        sizes,
        result,
        (offsets, collapsed, batching, [a + (a >= at) for a in theirs], indexed, at),
    )


def numbers(names, values):
    return ", ".join(f"{name} = {v}" for name, v in zip(names.split(), values, strict=True))


@cases(24)
def gathers(p):
    shape, indices, sizes, result, values = indexing(p)
    names = """offset_dims collapsed_slice_dims operand_batching_dims start_indices_batching_dims
        start_index_map index_vector_dim"""
    attrs = f"dimension_numbers = #stablehlo.gather<{numbers(names, values)}>"
    attrs += f", slice_sizes = {array(sizes)}"
    x = p.tensor(shape, p.pick(*ANY))
    p.returns(p.op("gather", [x, indices], result, x.element, attrs))


@cases(14)
def scatters(p):
    shape, indices, _, update_shape, values = indexing(p)
    names = """update_window_dims inserted_window_dims input_batching_dims
        scatter_indices_batching_dims scatter_dims_to_operand_dims index_vector_dim"""
    element = p.pick("f32", "f32", "i32", "i1", "ui8")
    name = p.pick(
        None,
        *(
            ("or", "and")
            if element == "i1"
            else ("add", "subtract", "multiply", "maximum", "minimum")
        ),
    )
    function = p.scalar_function([element] * 2, lambda x, y: p.op(name, [x, y]) if name else y)
    updates = p.tensor(update_shape, element)
    if name is None and math.prod(indices.shape) > len(values[4]):  # Which update wins is open.
        updates = p.broadcast(p.tensor((), element), update_shape)
    attrs = f"scatter_dimension_numbers = #stablehlo.scatter<{numbers(names, values)}>"
    p.returns(
        p.op(
            "scatter", [p.tensor(shape, element), indices, updates], shape, None, attrs, [function]
        )
    )


@cases(10)
def sorts(p):
    shape = [like(n + 2, n) for n in p.shape(p.integer(1, 3), free=p.pick(0, 1))]
    elements = [
        p.pick("f32", "f32", "bf16", "f64", "i1", *INTEGERS) for _ in range(p.integer(1, 3))
    ]
    keys = [
        (p.pick("LT", "GT"), p.pick(0, 1), p.pick(None, "TOTALORDER") if e in FLOATS else None)
        for e in elements
    ]
    count = p.integer(1, len(elements))

    def comparator(*arguments):
        result = None
        for at in reversed(range(count)):
            direction, is_swapped, kind = keys[at]
            pair = arguments[2 * at : 2 * at + 2][:: -1 if is_swapped else 1]
            pair = [p.op("abs", [x]) for x in pair] if elements[at] == "i16" else pair
            less = p.compare(direction, *pair, kind)
            result = (
                p.op("or", [less, p.op("and", [p.compare("EQ", *pair, kind), result])])
                if result
                else less
            )
        return result

    xs = [
        p.tensor(shape, e, from_edges(p, nan=bool(key[2])))
        for e, key in zip(elements, keys, strict=True)
    ]
    function = p.scalar_function([e for e in elements for _ in range(2)], comparator)
    attrs = f"dimension = {p.integer(0, len(shape) - 1)} : i64, is_stable = true"
    p.returns(*p.ops("sort", xs, [(shape, e) for e in elements], attrs, [function]))


@cases(4)
def top_k(p):
    shape, k = [*p.shape(p.integer(0, 2)), 9], p.integer(1, 9)
    x = p.tensor(shape, p.pick("f32", "i32"), from_edges(p))
    attrs = 'call_target_name = "mhlo.topk", mhlo.version = 1 : i64'
    attrs += f", mhlo.attributes = {{k = {k} : i64, largest = true}}"
    p.returns(
        *p.ops("custom_call", [x], [([*shape[:-1], k], e) for e in (x.element, "i32")], attrs)
    )


@cases(4)
def branches(p):
    x, count = p.tensor(p.shape(2, free=True)), p.integer(1, 5)
    names = ["negate", "abs", "exponential", "floor", "tanh"][:count]
    for index in (p.argument(p.integer(-2, 5), "i32"), p.tensor((), "i32")):
        regions = [p.region([], lambda name=name: p.op(name, [x])) for name in names]
        p.returns(p.op("case", [index], x.shape, "f32", regions=regions))
    regions = [p.region([], build) for build in (lambda: x, lambda: p.op("add", [x, x]))]
    p.returns(p.op("if", [p.tensor((), "i1")], x.shape, "f32", regions=regions))


@cases(4)
def loops(p):
    """A scan whose counter may run over both ends of its sequences."""
    length, step = p.integer(2, 5), p.pick(1, 1, 2)
    start, limit = (
        p.pick(p.constant, p.argument)(n, "i32")
        for n in (p.pick(0, 0, -2), length + p.pick(0, 0, 2, -9))
    )
    initial = [start, p.tensor([1, 3]), p.tensor([length, 3]), p.tensor([length, 3])]
    zero, weights = p.constant(0, "i32"), p.tensor([1, 3])

    def body(i, state, xs, ys):
        row = p.op("dynamic_slice", [xs, i, zero], [1, 3], "f32", f"slice_sizes = {array([1, 3])}")
        state = p.op("add", [p.op("multiply", [state, p.op("tanh", [weights])]), row])
        ys = p.op("dynamic_update_slice", [ys, state, i, zero], ys.shape, "f32")
        return p.op("add", [i, p.constant(step, "i32")]), state, xs, ys

    types = [(x.shape, x.element) for x in initial]
    regions = [p.region(types, lambda i, *_: p.compare("LT", i, limit)), p.region(types, body)]
    p.returns(*p.ops("while", initial, types, regions=regions))


@cases(4)
def computed_shapes(p):
    rows, columns = Free(p.integer(3, 6)), Free(p.integer(2, 4))
    x = p.tensor([rows, columns, 2])
    m, n = p.size(x, 0), p.size(x, 1)
    less = p.op("subtract", [m, p.constant(2, "i32")])
    p.returns(
        p.op(
            "dynamic_reshape",
            [x, p.vector([2, p.op("multiply", [m, n])])],
            [2, Free(rows * columns)],
            "f32",
        )
    )
    shape = p.vector([n, 3, less])
    p.returns(
        p.op(
            "dynamic_iota",
            [shape],
            [columns, 3, Free(rows - 2)],
            "f32",
            f"iota_dimension = {p.integer(0, 2)} : i64",
        )
    )
    row = p.argument(p.values([size := p.pick(1, columns)], "f32"), "f32", [Free(size)])
    p.returns(
        p.op(
            "dynamic_broadcast_in_dim",
            [row, shape],
            [columns, 3, Free(rows - 2)],
            "f32",
            f"broadcast_dimensions = {array([0])}",
        )
    )
    step = p.integer(1, 2)
    bounds = [p.vector(each) for each in ([less, 1, 0], [m, n, 1], [1, step, 1])]
    p.returns(
        p.op("real_dynamic_slice", [x, *bounds], [2, Free(len(range(1, columns, step))), 1], "f32")
    )
    amounts = [
        p.vector(each)
        for each in (
            [p.op("subtract", [p.constant(2, "i32"), m]), n, 0],
            [1, -1, 0],
            [0, step - 1, 0],
        )
    ]
    sizes = [Free(3), Free(columns + (columns - 1) * step), 2]
    p.returns(p.op("dynamic_pad", [x, p.tensor(()), *amounts], sizes, "f32"))
    wrapped = p.op("multiply", [m, p.constant(2**30, "i32")])
    p.returns(
        p.compare("GE", wrapped, p.constant(0, "i32")), p.op("convert", [wrapped], None, "i64")
    )


@cases(2)
def fourier_transforms(p):
    lengths = [p.integer(2, 6) for _ in range(p.integer(1, 3))]
    x = p.tensor([2, *lengths])

    def fft(kind, x, shape, element="complex<f32>"):
        return p.op(
            "fft",
            [x],
            shape,
            element,
            f"fft_type = #stablehlo<fft_type {kind}>, fft_length = {array(lengths)}",
        )

    half = fft("RFFT", x, [2, *lengths[:-1], lengths[-1] // 2 + 1])
    whole = fft(
        p.pick("FFT", "IFFT"),
        p.op("complex", [x, p.tensor(x.shape)], None, "complex<f32>"),
        x.shape,
    )
    p.returns(
        half,
        fft("IRFFT", half, x.shape, "f32"),
        *(p.op(name, [whole], None, "f32") for name in ("real", "imag", "abs")),
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("generator", GENERATORS, ids=lambda generator: generator.__name__)
def test_the_translation_gives_the_results_of_xla(generator, seed):
    p = Program(seed)
    for _ in range(GENERATORS[generator]):
        generator(p)
    p.check()
