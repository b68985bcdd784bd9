"""Damaged models end in a result or in one of our errors, never in a traceback or a hang.

GRAPHREWRITE_MUTATIONS sets how many are tried.
"""

import os
import random
import shutil
from pathlib import Path

import pytest

import graphrewrite as gr

TESTDATA = Path(__file__).parents[2] / "testdata"
SOURCES = [TESTDATA / "demo", *sorted(TESTDATA.glob("passes/*/*.pbtxt"))]
PIPELINES = [
    "prepare(device='CPU')",
    "serve(device='CPU')",
    "portable",
    "prune",
    "inline_functions",
]
PIPELINES += ["clear_devices,strip_xla,strip_debug_ops,add_default_attrs,strip_default_attrs"]
ODD_TEXTS = ["", "^", ":", "x:9", "x:-1", "a:b:c:d", "\x1b[2J", "Const", "If", "Switch", "/gpu:0"]
ODD_NUMBERS = [0, 1, 2, 3, 7, 20, 101, -1, 2**31 - 1, 2**40]


def fields_in(message):
    """Every populated field, as `(message, descriptor)`, in an order that a seed can rely on."""
    found, pending = [], [message]
    while pending:
        current = pending.pop()
        for field, value in current.ListFields():
            found.append((current, field))
            if hasattr(value, "keys"):
                pending += [value[k] for k in sorted(value) if hasattr(value[k], "ListFields")]
            elif field.message_type:
                pending += [value] if hasattr(value, "ListFields") else value
    return found


def mutate(message, rng):
    fields = fields_in(message)
    texts = [value for m, f in fields if isinstance(value := getattr(m, f.name), str)]
    owner, field = rng.choice(fields)
    value = getattr(owner, field.name)

    def like(old):
        if isinstance(old, str):
            return rng.choice(rng.choice([texts, texts, ODD_TEXTS]))
        return rng.randbytes(3) if isinstance(old, bytes) else type(old)(rng.choice(ODD_NUMBERS))

    try:
        if rng.random() < 0.2 or hasattr(value, "ListFields"):
            owner.ClearField(field.name)
        elif hasattr(value, "keys"):
            del value[rng.choice(sorted(value))]
        elif not hasattr(value, "append"):
            setattr(owner, field.name, like(value))
        elif not field.message_type and rng.random() < 0.6:
            value[rng.randrange(len(value))] = like(value[0])
        elif rng.random() < 0.5:
            del value[rng.randrange(len(value))]
        else:
            value.append(rng.choice(value))
    except ValueError:  # A number that the field cannot hold.
        mutate(message, rng)


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPHREWRITE_MUTATIONS", 150))))
def test_a_damaged_model(cli, tmp_path, seed):
    rng = random.Random(seed)
    source = SOURCES[0] if seed % 3 == 0 else rng.choice(SOURCES)
    message = gr.load(source).to_proto()
    for _ in range(rng.randint(1, 12 if source.is_dir() else 3)):
        if message.ListFields():
            mutate(message, rng)
    data = bytearray(message.SerializeToString(deterministic=True))
    if data and seed % 10 == 1:
        data[rng.randrange(len(data))] = rng.randrange(256)
    model = shutil.copytree(source, tmp_path / "in") if source.is_dir() else tmp_path / "in.pb"
    (model / "saved_model.pb" if source.is_dir() else model).write_bytes(data)

    commands = [["check", model], ["inspect", model], ["inspect", model, "--nodes"]]
    commands += [["diff", source, model], ["draw", model, tmp_path / "drawing.dot"]]
    for index, passes in enumerate(PIPELINES):
        commands.append(["rewrite", model, tmp_path / f"out{index}", f"--passes={passes}"])
    for command in commands:
        status, out, err = cli(*command)
        assert status in (0, 1, 2, 3), f"{command}\n{err}"
        assert "\x1b" not in out + err
