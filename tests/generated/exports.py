"""Models that TensorFlow itself traces and saves, with the interface of the other layouts.

Some cannot run in every loader as they are: they lack a saver or a signature, need a GPU, or take
one example at a time. Such a model is saved twice. Its sound twin gives the right answers, and the
rewriter gets the other, with a pipeline that starts by mending it.
"""

import dataclasses
import random

import numpy as np
import tensorflow as tf

from tests.generated import layers
from tests.generated.scopes import BOOL, INT, MATRIX, ROWS, sample

_INPUTS = {"flag": BOOL, "n": INT, "rows": ROWS, "x": MATRIX}
_IMAGE = (2, 2, 1)
_REPAIRS = ("repair_variables", "serve", "portable")
_CAN_SKIP_SAVER = "experimental_skip_saver" in tf.saved_model.SaveOptions.__slots__


@dataclasses.dataclass(frozen=True)
class GeneratedExport:
    recipe: object
    calls: list  # Each a signature key and a dict of inputs.

    def write(self, sound, given):
        """Saves the model. Returns the folder to rewrite, which is `given` if that differs."""
        module = _module(self.recipe)
        signatures = {"main": module.main, "state": module.state}
        tf.saved_model.save(module, str(sound), signatures)
        if not first_steps(self.recipe, []):
            return sound
        if _needs_gpu(self.recipe) or "batch_of_one" in self.recipe.traits:
            module = _module(self.recipe, is_sound=False)
            signatures = {"main": module.main, "state": module.state}
        if "no_signature" in self.recipe.traits:
            del signatures["main"]
        options = {"experimental_skip_saver": True} if _lacks_saver(self.recipe) else {}
        tf.saved_model.save(module, str(given), signatures, tf.saved_model.SaveOptions(**options))
        return given


def build(recipe):
    rng, calls = random.Random(recipe.seed), []
    for round_ in range(3):
        feeds = {key: sample(rng, type_) for key, type_ in _INPUTS.items()}
        batch = rng.randint(1, 3)
        pixels = np.reshape(rng.choices(range(256), k=4 * batch), (batch, *_IMAGE))
        feeds |= {"flag": np.array(round_ % 2 == 0), "pixels": np.float32(pixels)}
        calls += [("main", feeds), ("state", {})]
    return GeneratedExport(recipe, calls)


def first_steps(recipe, pipeline):
    """What has to run before `pipeline`, for the result to work in every loader."""
    steps = []
    if "no_signature" in recipe.traits:
        steps.append("add_signature(function='main', key='main')")
    if _needs_gpu(recipe):
        steps.append("lower_cudnn_rnns")
    if "batch_of_one" in recipe.traits:
        steps.append("free_batch(inputs=['pixels'])")
    if _lacks_saver(recipe) and not [*steps, *pipeline, ""][0].startswith(_REPAIRS):
        steps.insert(0, "repair_variables")
    return steps


def _lacks_saver(recipe):
    return "no_saver" in recipe.traits and _CAN_SKIP_SAVER


def _needs_gpu(recipe):
    return any(name == layers.cudnn_rnn.__name__ for name, _ in recipe.steps)


def _module(recipe, is_sound=True):
    net = layers.Network(random.Random(recipe.seed))
    stem, head = net.weight(1, layers.WIDTH), net.weight(layers.WIDTH, 2)
    position, total = net.weight(4, layers.WIDTH), net.weight()
    steps = []
    for name, seed in recipe.steps:
        net.rng.seed(f"{recipe.seed} {seed}")
        steps.append(getattr(layers, name)(net))
    batch = 1 if "batch_of_one" in recipe.traits and not is_sound else None
    # A loop over the batch would update once for each row.
    is_stateful = "stateful" in recipe.traits and "batch_of_one" not in recipe.traits

    def main(flag, n, pixels, rows, x):
        h = tf.reshape(pixels, [batch or -1, 4, 1]) / 255 * stem + position
        if "any_length" in recipe.traits:
            h = h[:, : n + 2]
        for step in steps:
            h = step(h, {"pixels": pixels, "for_gpu": not is_sound})
        y = tf.tanh(tf.reduce_mean(h, 1)) @ head + tf.reduce_mean(x) * tf.reduce_mean(rows, 0)
        if is_stateful:
            total.assign_add(tf.reduce_mean(x))
        return {"y": tf.cond(flag, lambda: y, lambda: y - total), "done": n}

    specs = {key: tf.TensorSpec(t.shape, t.dtype, key) for key, t in _INPUTS.items()}
    specs["pixels"] = tf.TensorSpec([batch, *_IMAGE], name="pixels")
    module = tf.Module()
    module.weights = net.variables
    module.main = tf.function(main, [specs[key] for key in sorted(specs)], autograph=False)
    module.state = tf.function(lambda: {"total": total.read_value()}, [], autograph=False)
    return module
