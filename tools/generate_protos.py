"""Writes the *_pb2.py modules from protos/*.proto. With --check, only compares.

protoc's own Python output refuses to load on a protobuf older than itself, and TensorFlow
2.15 to 2.22 span protobuf 4 to 7. So protoc only compiles the descriptors.
"""

import sys
import tempfile
from importlib import resources
from pathlib import Path

from google.protobuf import descriptor_pb2
from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = {"pipeline": "pipeline", "report": "pipeline", "warmup": "ir/saved_model"}


def compile_descriptor(proto):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "descriptors")
        includes = [
            f"-Igraphrewrite={proto.parent}",
            f"-I{resources.files('grpc_tools') / '_proto'}",
        ]
        if protoc.main(["protoc", *includes, f"-o{output}", f"graphrewrite/{proto.name}"]):
            sys.exit(f"protoc rejects {proto}")
        return descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes()).file[0]


def module_text(proto):
    file = compile_descriptor(proto)
    imported = "".join(f", {Path(name).stem}_pb2" for name in file.dependency)
    lines = [
        f"# Generated from protos/{proto.name} by tools/generate_protos.py. Do not edit.",
        "# mypy: ignore-errors",
        "from typing import Any",
        "",
        f"from google.protobuf import descriptor_pool, message_factory{imported}",
        "",
        f"DESCRIPTOR = descriptor_pool.Default().AddSerializedFile({file.SerializeToString()!r})",
    ]
    for message in file.message_type:
        descriptor = f"DESCRIPTOR.message_types_by_name[{message.name!r}]"
        lines.append(f"{message.name}: Any = message_factory.GetMessageClass({descriptor})")
    return "\n".join(lines) + "\n"


def main():
    for proto in sorted((ROOT / "protos").glob("*.proto")):
        module = ROOT / "graphrewrite" / PACKAGES[proto.stem] / f"{proto.stem}_pb2.py"
        if "--check" not in sys.argv:
            module.write_text(module_text(proto))
        elif module.read_text() != module_text(proto):
            sys.exit(f"{module} is out of date. Run tools/generate_protos.py.")


if __name__ == "__main__":
    main()
