"""LSTMs, GRUs and plain cells: in a While, in a TF1 loop, unrolled, and as cuDNN's op."""

import contextlib

import numpy as np
import tensorflow as tf

_TIME_FIRST = [1, 0, 2]


def _gates(net, count):
    """A function from an input and a state to `count` gates, before their activations."""
    width, bias = net.width, net.weight(count * net.width)
    if net.chance(0.5):
        kernel = net.weight(2 * width, count * width)
        return lambda x, h: tf.split(tf.concat([x, h], 1) @ kernel + bias, count, 1)
    kernel, recurrent = (net.weight(width, count * width) for _ in range(2))
    if net.chance(0.7):
        return lambda x, h: tf.split(tf.nn.bias_add(x @ kernel + h @ recurrent, bias), count, 1)

    def sliced(x, h):
        z = x @ kernel + bias + h @ recurrent
        return [z[:, k * width : (k + 1) * width] for k in range(count)]

    return sliced


def _lstm(net):
    gates, order = _gates(net, 4), net.rng.sample("ifgo", 4)
    forget_bias, squash = net.choose(0, 0, 1), net.near(tf.tanh, tf.nn.softsign)
    gate, output = net.near(tf.sigmoid, tf.tanh), net.near("o", "i")
    reads_old_cell = net.near(False, True)
    peepholes = {name: net.weight(net.width) for name in "ifo"} if net.chance(0.25) else {}
    peeks_at_old_cell = net.near(False, True)

    def step(x, h, c):
        z = dict(zip(order, gates(x, h), strict=True))
        z |= {name: z[name] + peepholes[name] * c for name in "if" if peepholes}
        kept = tf.sigmoid(z["f"] + forget_bias if forget_bias else z["f"])
        new = kept * c + gate(z["i"]) * tf.tanh(z["g"])
        if peepholes:
            z["o"] += peepholes["o"] * (c if peeks_at_old_cell else new)
        return tf.sigmoid(z[output]) * squash(c if reads_old_cell else new), new

    return step, 2


def _gru(net):
    gates, candidate = _gates(net, 2), _gates(net, 1)
    resets_input = net.near(False, True)

    def step(x, h):
        reset, update = map(tf.sigmoid, gates(x, h))
        kept = reset * (x if resets_input else h)
        return (update * h + (1 - update) * tf.tanh(*candidate(x, kept)),)

    return step, 1


def _plain(net):
    gates, reads_input_twice = _gates(net, 1), net.near(False, True)
    return lambda x, h: (tf.tanh(*gates(x, x * h if reads_input_twice else h)),), 1


def _stack(net):
    (first, count), (second, more) = _lstm(net), net.usually(_lstm, _gru)(net)
    passed_on = net.near(0, 1)

    def step(x, *states):
        lower = first(x, *states[more:])
        return *second(lower[passed_on], *states[:more]), *lower

    return step, count + more


def _mask(net, length):
    """At times, a function that gives the rows which a step leaves out their old values."""
    x, kind = net.inputs["x"], net.choose("flags", "lengths", None, None, None)
    if kind == "flags":
        flags = tf.transpose(x[:, :, :1] > -0.5, _TIME_FIRST)
        return lambda t, new, old: tf.where(flags[t], new, old)
    if kind == "lengths":
        lengths = tf.cast(net.inputs["ids"][:, 0], tf.int32) % (length + 1)
        is_over = net.near(tf.greater_equal, tf.less)
        return lambda t, new, old: tf.compat.v1.where(is_over(t, lengths), old, new)
    return lambda t, new, old: new


def recurrent(net, h):
    cell, count = net.choose(_lstm, _lstm, _gru, _plain, _stack)(net)
    zeros = tf.zeros([net.size(h, 0), net.width])
    states = tuple(zeros if net.chance(0.7) else tf.tanh(h[:, 0]) for _ in range(count))
    if net.chance(0.25):
        return _unrolled(net, h, cell, states)

    length, is_tf1 = net.size(h, 1), net.chance(0.6)
    with _tf1_control_flow() if is_tf1 else contextlib.nullcontext():
        read = _reader(net, h)
    masked, skips_steps = _mask(net, length), net.chance(0.15)
    keeps_all, shape = net.chance(0.6), zeros.shape
    first, stride = (0, 1) if keeps_all else net.near((0, 1), (1, 1), (0, 2))
    written = net.near(0, -1)

    def body(t, old, outputs):
        def step():
            return tuple(masked(t, *pair) for pair in zip(cell(read(t), *old), old, strict=True))

        new = tf.compat.v1.cond(tf.equal(t, 1), lambda: old, step, True) if skips_steps else step()
        new = tuple(tf.ensure_shape(s, shape) if s.shape != shape else s for s in new)
        return t + stride, new, outputs.write(t, new[written]) if keeps_all else outputs

    with _tf1_control_flow() if is_tf1 else contextlib.nullcontext():
        start = (first, states, tf.TensorArray(tf.float32, length) if keeps_all else ())
        _, states, outputs = tf.while_loop(lambda t, *_: t < length, body, start)
        last = net.choose(*states)[:, None]
        if not keeps_all:
            return h + last
        sequence = tf.transpose(outputs.stack(), _TIME_FIRST)
    return sequence + last if net.chance(0.3) else sequence


def _unrolled(net, h, cell, states):
    count = net.choose(3, 5, 6)
    items = tf.unstack(tf.gather(h, tf.range(count) % net.size(h, 1), axis=1), count, axis=1)
    odd_step, outputs = net.near(None, 0, 2, count - 1), []
    for t, item in enumerate(items[:: net.choose(1, 1, -1)]):
        states = tuple(map(net.shared, cell(item, *states[:: -1 if t == odd_step else 1])))
        outputs.append(states[0])
    kept = net.choose(outputs, outputs[::-1], outputs[1::2], states)
    return h + tf.reduce_sum(tf.cumsum(tf.stack(kept, 1), 1), 1, keepdims=True) / count**2


def _reader(net, h):
    """A function from the number of a step to its input."""
    match net.usually("list", "slice", "gather"):
        case "slice":
            return lambda t: h[:, t]
        case "gather":
            return lambda t: tf.gather(h, t, axis=1)
    steps = tf.transpose(h, _TIME_FIRST)
    steps = tf.reverse(steps, [0]) if net.chance(0.2) else steps
    items = tf.TensorArray(tf.float32, net.size(h, 1)).unstack(steps)
    return net.near(items.read, lambda t: items.read(t // 2), lambda t: items.read(0))


@contextlib.contextmanager
def _tf1_control_flow():
    """It has no effect inside a function."""
    tf.compat.v1.disable_control_flow_v2()
    try:
        yield
    finally:
        tf.compat.v1.enable_control_flow_v2()


def large_loop(net, h):
    """A loop that reads weights which are large enough for the checkpoint."""
    table, is_inside = net.array(2**14 // net.width + 1, net.width), net.chance(0.5)
    outside = None if is_inside else net.stored(table)

    def body(step, state):
        return step + 1, tf.tanh(state + (tf.constant(table) if is_inside else outside)[step])

    with _tf1_control_flow() if net.chance(0.6) else contextlib.nullcontext():
        return tf.while_loop(lambda step, _: step < 2, body, (0, h))[1]


def cudnn_rnn(net, h):
    """Only a GPU runs the op, so the model that gives the right answers has a loop instead."""
    mode, width = net.choose("lstm", "gru", "rnn_tanh", "rnn_relu"), net.width
    count = 2 * {"lstm": 4, "gru": 3}.get(mode, 1)  # For the input, and then for the state.
    kernels, biases = net.array(count, width, width) / 2, net.array(count, width)
    op, is_packed = net.choose(tf.raw_ops.CudnnRNN, tf.raw_ops.CudnnRNNV2), net.chance(0.5)
    # The lowering needs the width.
    steps = tf.transpose(tf.ensure_shape(h, [None, None, width]), _TIME_FIRST)
    state = tf.tanh(steps[0])
    if not net.has_gpu:
        # The op takes any number of steps, and `tf.scan` only as many as it knows of.
        any_length = tf.compat.v1.placeholder_with_default(steps, [None, *steps.shape[1:]])
        outputs = tf.scan(_cudnn_cell(mode, kernels, biases), any_length, (state, -state))[0]
        outputs.set_shape(steps.shape)
        return tf.transpose(net.shared(tf.identity(outputs, name="cudnn")), _TIME_FIRST)
    if is_packed:
        params = np.concatenate([kernels.ravel(), biases.ravel()])
    else:
        sizes = {"num_layers": 1, "num_units": width, "input_size": width}
        params = tf.raw_ops.CudnnRNNCanonicalToParams(
            weights=[*kernels], biases=[*biases], rnn_mode=mode, **sizes
        )
    states = {"input_h": state[None], "input_c": -state[None]}
    results = op(input=steps, params=params, rnn_mode=mode, name="cudnn", **states)
    return tf.transpose(net.shared(results.output), _TIME_FIRST)


def _cudnn_cell(mode, kernels, biases):
    halves = [*zip(np.split(kernels, 2), np.split(biases, 2), strict=True)]

    def step(states, x):
        h, c = states
        of_x, of_h = (
            tf.split(value @ np.concatenate(kernel).T + bias.ravel(), len(kernel), 1)
            for value, (kernel, bias) in zip((x, h), halves, strict=True)
        )
        z = [a + b for a, b in zip(of_x, of_h, strict=True)]
        if mode == "lstm":
            c = tf.sigmoid(z[1]) * c + tf.sigmoid(z[0]) * tf.tanh(z[2])
            return tf.sigmoid(z[3]) * tf.tanh(c), c
        if mode == "gru":
            update = tf.sigmoid(z[1])
            return update * h + (1 - update) * tf.tanh(of_x[2] + tf.sigmoid(z[0]) * of_h[2]), c
        return (tf.tanh if mode == "rnn_tanh" else tf.nn.relu)(z[0]), c

    return step
