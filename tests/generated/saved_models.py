"""Wraps a generated graph as a SavedModel, in the way of TF1 or with TF2's object graph."""

import dataclasses

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import variable_pb2
from tensorflow.core.protobuf import saved_model_pb2, trackable_object_graph_pb2
from tensorflow.python.saved_model import nested_structure_coder

from tests.generated.scopes import TEXT, Value

_OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


@dataclasses.dataclass(frozen=True)
class Variable:
    handle: Value
    weights: np.ndarray
    initializer: str
    snapshot: Value

    @property
    def name(self):
        return self.handle.node

    @property
    def checkpoint_key(self):
        return f"{self.name}/.ATTRIBUTES/VARIABLE_VALUE"


@dataclasses.dataclass(frozen=True)
class Signature:
    inputs: dict  # Values of the top graph, by key.
    outputs: dict
    function: str = ""  # For an object graph. It takes the inputs, then every variable.


def tensor_name(value):
    return value.edge if ":" in value.edge else f"{value.edge}:0"


def add_saver(scope, variables):
    """Adds nodes that save and restore the variables, and returns their SaverDef."""
    path = scope.const(np.array(b"model", object), name="save/Const", bare=True)
    keys = scope.const(np.array([v.checkpoint_key.encode() for v in variables], object), bare=True)
    slices = scope.const(np.array([b""] * len(variables), object), bare=True)

    snapshots = [variable.snapshot for variable in variables]
    scope.ops("SaveV2", path, keys, slices, snapshots, types=[], name="save/SaveV2", bare=True)
    saved = scope.op("Identity", path, type=TEXT, after=["save/SaveV2"], bare=True)

    types = [snapshot.type for snapshot in snapshots]
    options = {"types": types, "dtypes": [type_.dtype for type_ in types], "bare": True}
    restored = scope.ops("RestoreV2", path, keys, slices, **options)
    assigns = [f"save/{variable.name}" for variable in variables]
    for variable, value, name in zip(variables, restored, assigns, strict=True):
        scope.ops("AssignVariableOp", variable.handle, value, types=[], name=name, bare=True)
    scope.ops("NoOp", types=[], name="save/restore_all", after=assigns, bare=True)
    return tf.compat.v1.train.SaverDef(
        filename_tensor_name=tensor_name(path),
        save_tensor_name=tensor_name(saved),
        restore_op_name="save/restore_all",
        version=tf.compat.v1.train.SaverDef.V2,
    )


def saved_model(graph_def, saver_def, signatures, variables):
    """The SavedModel message, and the tensors of its checkpoint by key."""
    proto = saved_model_pb2.SavedModel(saved_model_schema_version=1)
    meta_graph = proto.meta_graphs.add(graph_def=graph_def, saver_def=saver_def)
    meta_graph.meta_info_def.tags.append("serve")
    meta_graph.meta_info_def.tensorflow_version = tf.__version__
    for key, signature in signatures.items():
        signature_def = meta_graph.signature_def[key]
        signature_def.method_name = tf.saved_model.PREDICT_METHOD_NAME
        _describe(signature.inputs, signature_def.inputs)
        _describe(signature.outputs, signature_def.outputs)

    checkpoint = {variable.checkpoint_key: variable.weights for variable in variables}
    if all(signature.function for signature in signatures.values()):
        _add_objects(meta_graph.object_graph_def, signatures, variables)
        checkpoint[_OBJECT_GRAPH_KEY] = _checkpoint_objects(variables).SerializeToString()
    else:
        for variable in variables:
            variable_def = variable_pb2.VariableDef(
                variable_name=tensor_name(variable.handle),
                initializer_name=variable.initializer,
                snapshot_name=tensor_name(variable.snapshot),
                is_resource=True,
            )
            collection = meta_graph.collection_def["variables"]
            collection.bytes_list.value.append(variable_def.SerializeToString())
    return proto, checkpoint


def write(folder, proto, checkpoint):
    (folder / "variables").mkdir(parents=True)
    (folder / "saved_model.pb").write_bytes(proto.SerializeToString())
    tf.raw_ops.SaveV2(
        prefix=str(folder / "variables" / "variables"),
        tensor_names=[*checkpoint],
        shape_and_slices=[""] * len(checkpoint),
        tensors=[*checkpoint.values()],
    )


def _describe(values, infos):
    for key, value in values.items():
        infos[key].name = tensor_name(value)
        infos[key].dtype = value.type.dtype.as_datatype_enum
        infos[key].tensor_shape.CopyFrom(tf.TensorShape(value.type.shape).as_proto())


def _add_objects(objects, signatures, variables):
    def add_child(parent, name):
        parent.children.add(node_id=len(objects.nodes), local_name=name)
        return objects.nodes.add()

    def make_user_object(node, identifier):
        node.user_object.identifier = identifier
        node.user_object.version.producer = node.user_object.version.min_consumer = 1
        return node

    root = make_user_object(objects.nodes.add(), "_generic_user_object")
    for variable in variables:
        saved = add_child(root, variable.name).variable
        saved.name, saved.dtype = variable.name, tf.float32.as_datatype_enum
        saved.shape.CopyFrom(tf.TensorShape(variable.weights.shape).as_proto())
    signature_map = make_user_object(add_child(root, "signatures"), "signature_map")
    for key, signature in signatures.items():
        bare = add_child(signature_map, key).bare_concrete_function
        bare.concrete_function_name = signature.function
        bare.argument_keywords.extend(signature.inputs)
        concrete = objects.concrete_functions[signature.function]
        concrete.bound_inputs.extend(range(1, len(variables) + 1))
        encode = nested_structure_coder.encode_structure
        concrete.canonicalized_input_signature.CopyFrom(encode(((), _specs(signature.inputs))))
        concrete.output_signature.CopyFrom(encode(_specs(signature.outputs)))


def _specs(values):
    return {k: tf.TensorSpec(v.type.shape, v.type.dtype, name=k) for k, v in values.items()}


def _checkpoint_objects(variables):
    objects = trackable_object_graph_pb2.TrackableObjectGraph()
    root = objects.nodes.add()
    for variable in variables:
        root.children.add(node_id=len(objects.nodes), local_name=variable.name)
        key = variable.checkpoint_key
        objects.nodes.add().attributes.add(name="VARIABLE_VALUE", checkpoint_key=key)
    return objects
