"""TensorFlow's C++ SavedModel loader, reached through the C API in the installed wheel."""

import contextlib
import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import tensorflow as tf

_TSTRING_BYTES = 24  # sizeof(TF_TString)


class _Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


class _Buffer(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("length", c_size_t), ("deallocator", c_void_p))


_P = c_void_p
_PROTOTYPES = {  # name: (result, *arguments)
    "TF_NewStatus": (_P,),
    "TF_DeleteStatus": (None, _P),
    "TF_GetCode": (c_int, _P),
    "TF_Message": (c_char_p, _P),
    "TF_NewBuffer": (POINTER(_Buffer),),
    "TF_DeleteBuffer": (None, _P),
    "TF_NewGraph": (_P,),
    "TF_DeleteGraph": (None, _P),
    "TF_GraphOperationByName": (_P, _P, c_char_p),
    "TF_NewSessionOptions": (_P,),
    "TF_DeleteSessionOptions": (None, _P),
    "TF_SetConfig": (None, _P, c_char_p, c_size_t, _P),
    "TF_LoadSessionFromSavedModel": (_P, _P, _P, c_char_p, _P, c_int, _P, _P, _P),
    "TF_SessionRun": (None, _P, _P, _P, _P, c_int, _P, _P, c_int, _P, c_int, _P, _P),
    "TF_DeleteSession": (None, _P, _P),
    "TF_AllocateTensor": (_P, c_int, _P, c_int, c_size_t),
    "TF_DeleteTensor": (None, _P),
    "TF_TensorType": (c_int, _P),
    "TF_NumDims": (c_int, _P),
    "TF_Dim": (c_int64, _P, c_int),
    "TF_TensorData": (_P, _P),
    "TF_TensorByteSize": (c_size_t, _P),
    "TF_StringInit": (None, _P),
    "TF_StringCopy": (None, _P, c_char_p, c_size_t),
    "TF_StringGetDataPointer": (_P, _P),
    "TF_StringGetSize": (c_size_t, _P),
}


@contextlib.contextmanager
def load_saved_model(folder, tags, config):
    """Yields the serialized MetaGraphDef, and `run(tensor names, {tensor name: array})`."""
    api = _api()
    with contextlib.ExitStack() as cleanup:
        options, graph, buffer = api.TF_NewSessionOptions(), api.TF_NewGraph(), api.TF_NewBuffer()
        cleanup.callback(api.TF_DeleteSessionOptions, options)
        cleanup.callback(api.TF_DeleteGraph, graph)
        cleanup.callback(api.TF_DeleteBuffer, buffer)
        _checked(api.TF_SetConfig, options, config, len(config))
        session = _checked(
            api.TF_LoadSessionFromSavedModel,
            *(options, None, folder.encode()),
            *(_array(c_char_p, [tag.encode() for tag in tags]), len(tags)),
            *(graph, buffer),
        )
        cleanup.callback(_checked, api.TF_DeleteSession, session)
        meta_graph = ctypes.string_at(buffer.contents.data, buffer.contents.length)
        yield meta_graph, functools.partial(_run, session, graph)


def _run(session, graph, fetches, feeds):
    api = _api()
    inputs = _array(_P, [_to_tensor(value) for value in feeds.values()])
    outputs = _array(_P, [None] * len(fetches))
    try:
        _checked(
            api.TF_SessionRun,
            *(session, None),
            *(_ports(graph, feeds), inputs, len(inputs)),
            *(_ports(graph, fetches), outputs, len(outputs)),
            *(None, 0, None),
        )
        return [_from_tensor(tensor) for tensor in outputs]
    finally:
        for tensor in [*inputs, *outputs]:
            api.TF_DeleteTensor(tensor)


def _ports(graph, tensor_names):
    ports = []
    for tensor_name in tensor_names:
        node, _, index = tensor_name.partition(":")
        operation = _api().TF_GraphOperationByName(graph, node.encode())
        if not operation:
            raise KeyError(f"The graph has no node {node!r}")
        ports.append(_Output(operation, int(index or 0)))
    return _array(_Output, ports)


def _to_tensor(value):
    api = _api()
    dtype = tf.as_dtype(value.dtype)
    size = value.size * _TSTRING_BYTES if dtype == tf.string else value.nbytes
    dims = _array(c_int64, value.shape)
    tensor = api.TF_AllocateTensor(dtype.as_datatype_enum, dims, len(dims), size)
    data = api.TF_TensorData(tensor)
    if dtype == tf.string:
        for position, item in enumerate(map(tf.compat.as_bytes, value.flat)):
            api.TF_StringInit(data + position * _TSTRING_BYTES)
            api.TF_StringCopy(data + position * _TSTRING_BYTES, item, len(item))
    else:
        ctypes.memmove(data, value.tobytes(), size)
    return tensor


def _from_tensor(tensor):
    api = _api()
    dtype = tf.as_dtype(api.TF_TensorType(tensor))
    shape = [api.TF_Dim(tensor, axis) for axis in range(api.TF_NumDims(tensor))]
    data, size = api.TF_TensorData(tensor) or 0, api.TF_TensorByteSize(tensor)
    if dtype != tf.string:
        return np.frombuffer(ctypes.string_at(data, size), dtype.as_numpy_dtype).reshape(shape)
    items = [
        ctypes.string_at(api.TF_StringGetDataPointer(item), api.TF_StringGetSize(item))
        for item in range(data, data + size, _TSTRING_BYTES)
    ]
    return np.array(items, dtype=object).reshape(shape)


def _array(item_type, items):
    return (item_type * len(items))(*items)


def _checked(function, *arguments):
    """Calls a function whose last argument is a status, and raises as Python's API would."""
    api = _api()
    status = api.TF_NewStatus()
    try:
        result = function(*arguments, status)
        if code := api.TF_GetCode(status):
            message = api.TF_Message(status).decode(errors="replace")
            raise tf.errors.OpError(None, None, message, code)
        return result
    finally:
        api.TF_DeleteStatus(status)


@functools.cache
def _api():
    (path, *_) = sorted(Path(tf.sysconfig.get_lib()).glob("libtensorflow_cc.*2*"))
    library = ctypes.CDLL(str(path))
    for name, (result, *arguments) in _PROTOTYPES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
