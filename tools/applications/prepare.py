"""Fetches the applications, and writes each as FOLDER/NAME: a SavedModel with its requests.

What exists already is kept, so delete a folder to have it made again.
"""

import io
import json
import shutil
import subprocess
import sys
import tempfile
import venv
import wave
import zipfile
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras
from tensorflow.core.protobuf import saved_model_pb2

SIGNATURE = "serving_default"
MANIFEST = json.loads(Path(__file__).with_name("manifest.json").read_text())
_EXPORTER_NEEDS = ["transformers==4.49.0", "tensorflow==2.19.*", "tf-keras==2.19.*", "scikit-image"]


def prepare(name: str, folder: Path) -> None:
    application, export = MANIFEST[name], folder / name
    source = application["source"]
    if (export / "ready").exists():
        return
    shutil.rmtree(export, ignore_errors=True)
    if "hub" in source:
        script = Path(__file__).with_name("export_transformers.py")
        _run(_exporter_python(folder), script, source["hub"], source["task"], export)
    else:
        sizes = {1, application.get("batch", 1)}
        requests = {size: _request(application["inputs"], size, folder) for size in sizes}
        if "built" in source:
            _save_keras(_ranker(), application["inputs"], export)
        else:
            _save(_fetch(source, folder / "downloads" / name), application, export)
        for size, feeds in requests.items():
            np.savez(export / f"feeds_{size}.npz", **feeds)
    (export / "ready").touch()


def samples(name: str, folder: Path) -> tuple[Path, Path]:
    """Two files of many inputs for a Hugging Face model, which have none in common."""
    paths = [folder / "samples" / f"{name}_{part}.npz" for part in ("search", "unseen")]
    if not paths[1].exists():
        paths[1].parent.mkdir(exist_ok=True)
        source, script = MANIFEST[name]["source"], Path(__file__).with_name("sample_inputs.py")
        _run(_exporter_python(folder), script, source["hub"], source["task"], *paths)
    return paths[0], paths[1]


def _run(*words) -> None:
    subprocess.run(list(map(str, words)), check=True)


def _exporter_python(folder: Path) -> Path:
    environment = folder / "downloads" / "exporter"
    if not environment.exists():
        venv.create(environment, with_pip=True)
    _run(environment / "bin/python", "-m", "pip", "install", "--quiet", *_EXPORTER_NEEDS)
    return environment / "bin/python"


def _fetch(source: dict, downloads: Path) -> Path:
    path = downloads / source["path"]
    if path.exists():
        return path
    downloads.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        if "git" in source:
            _run("git", "clone", "--quiet", "--bare", "--filter=blob:none", source["git"], scratch)
            git = ("git", f"--git-dir={scratch}", f"--work-tree={downloads}")
            _run(*git, "checkout", source["commit"], "--", source["path"])
        else:
            options = ("--quiet", "--no-deps", "--only-binary=:all:", f"--dest={scratch}")
            _run(sys.executable, "-m", "pip", "download", *options, source["pypi"])
            with zipfile.ZipFile(next(Path(scratch).iterdir())) as wheel:
                members = [name for name in wheel.namelist() if name.startswith(source["path"])]
                wheel.extractall(downloads, members)
    return path


def _save(path: Path, application: dict, export: Path) -> None:
    if path.is_dir():
        shutil.copytree(path, export)
    elif path.suffix == ".pb":
        _save_frozen_graph(path, application["inputs"], application["outputs"], export)
    else:
        _save_keras(tf_keras.models.load_model(path, compile=False), application["inputs"], export)


def _save_frozen_graph(path: Path, inputs: dict, outputs: list[str], export: Path) -> None:
    """Adds a signature and leaves the graph as it is, so that one loader reads every model."""
    model = saved_model_pb2.SavedModel(saved_model_schema_version=1)
    meta_graph = model.meta_graphs.add()
    meta_graph.meta_info_def.tags.append(tf.saved_model.SERVING)
    meta_graph.meta_info_def.tensorflow_version = tf.__version__
    meta_graph.graph_def.ParseFromString(path.read_bytes())
    signature = meta_graph.signature_def[SIGNATURE]
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(meta_graph.graph_def, name="")
        for infos, names in ((signature.inputs, inputs), (signature.outputs, outputs)):
            for name in names:
                tensor = graph.get_tensor_by_name(f"{name}:0")
                infos[_key(name)].CopyFrom(tf.compat.v1.saved_model.build_tensor_info(tensor))
    export.mkdir()
    (export / "saved_model.pb").write_bytes(model.SerializeToString())


def _save_keras(model, inputs: dict, export: Path) -> None:
    specs = [
        tf.TensorSpec(tensor.shape, tensor.dtype, name)
        for name, tensor in zip(inputs, model.inputs, strict=True)
    ]
    serve = tf.function(lambda *tensors: {"output": model(list(tensors))}, input_signature=specs)
    tf.saved_model.save(model, str(export), signatures=serve)


def _ranker():
    """Scores candidates for one user, whose features are repeated for each of them."""
    layers = tf_keras.layers
    tf_keras.utils.set_random_seed(0)
    user, items = tf_keras.Input([60], 1, dtype="int32"), tf_keras.Input([20], dtype="int32")
    ids = tf.unstack(tf.tile(user, [tf.shape(items)[0], 1]), axis=1) + tf.unstack(items, axis=1)
    x = layers.Concatenate()([layers.Embedding(1000, 16)(column) for column in ids])
    for units in (256, 128, 64):
        x = layers.Dense(units, activation="relu")(x)
    return tf_keras.Model([user, items], layers.Dense(1, activation="sigmoid")(x))


def _key(name: str) -> str:
    return name.rpartition("/")[2]


def _request(inputs: dict, batch: int, folder: Path) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {_key(name): _input(spec, batch, random, folder) for name, spec in inputs.items()}


def _input(spec: dict, batch: int, random: np.random.Generator, folder: Path) -> np.ndarray:
    match spec:
        case {"shape": shape}:
            sizes = [batch if size == -1 else size for size in shape]
            return random.uniform(0, spec.get("high", 1), sizes).astype(spec.get("dtype", "f4"))
        case {"value": value}:
            return np.array(value, bool if isinstance(value, bool) else np.float32)
        case {"text": text}:
            return np.array([text.encode()] * batch)
        case {"example": features}:
            return np.array([_example(features)] * batch)
        case {"wav_samples": count}:
            return np.array(_wav(count, random))
        case {"photo": name}:
            with tempfile.NamedTemporaryFile(suffix=".npy") as file:
                code = f"import numpy, skimage.data as d; numpy.save({file.name!r}, d.{name}())"
                _run(_exporter_python(folder), "-c", code)
                return np.load(file.name).astype(np.float32)
    raise ValueError(f"{spec} describes no input")


def _example(features: dict) -> bytes:
    example = tf.train.Example()
    for name, value in features.items():
        kind = {int: "int64_list", float: "float_list", str: "bytes_list"}[type(value)]
        stored = value.encode() if isinstance(value, str) else value
        getattr(example.features.feature[name], kind).value.append(stored)
    return example.SerializeToString()


def _wav(count: int, random: np.random.Generator) -> bytes:
    samples = random.integers(-3000, 3000, count, np.int16)
    samples[-1] = -1  # NumPy drops zero bytes from the end of a string.
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, 16000, count, "NONE", ""))
        file.writeframes(samples.tobytes())
    return content.getvalue()
