"""What TensorFlow alone can do with a serialized StableHLO program: list it, and downgrade it.

MLIR may crash on damaged bytes, so it runs in a fork.
"""

from __future__ import annotations

import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from graphrewrite.errors import Declined
from graphrewrite.runtime import isolation, tf_import

_HEADER = re.compile(rb"ML\xefR.StableHLO_v(\d+\.\d+\.\d+)\0", re.DOTALL)
_OPERATION = re.compile(r'^ *(?:%[^=\n]* = )?"?(\w+\.\w+)"?( @"?[\w.$-]+| "[\w.]+")?', re.MULTILINE)
_COMPOSITE = re.compile(
    r'= stablehlo\.composite "[^"]*" ?([^{\n]*)\{.*decomposition = (@"[^"]*"|@[\w.$-]+).*\} :'
)
_STRUCTURE = ("func.", "stablehlo.return", "stablehlo.constant")
_BUILT_IN_CALLS = re.compile(
    r"(mhlo|stablehlo|tf|xla\.sdy)\..*|ApproxTopK|LayoutConstraint|SPMD\w+|Sharding|shape_assertion"
)


@dataclass(frozen=True)
class Listing:
    ops: dict[str, int]
    """The most frequent first. A custom call is listed with its target."""
    is_partitioned: bool
    has_tokens: bool


def stablehlo_version(module: bytes) -> str | None:
    """The version that a program was written for."""
    header = _HEADER.match(module)
    return header[1].decode() if header else None


def uses_shardy(module: bytes) -> bool:
    """Whether the name of that dialect is among its strings."""
    return b"\0sdy\0" in module


def as_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def foreign_calls(ops: Iterable[str]) -> list[str]:
    """The targets of a listing's custom calls that are left to a library, such as LAPACK."""
    targets = (op.partition("@")[2] for op in ops if op.startswith("custom_call "))
    return [target for target in targets if not _BUILT_IN_CALLS.fullmatch(target)]


def newest_versions() -> tuple[str, int]:
    """Those of StableHLO and of XlaCallModule that the installed TensorFlow runs."""
    tf_import.tensorflow()
    from tensorflow.compiler.tf2xla.python import xla

    return _stablehlo().get_current_version(), xla.call_module_maximum_supported_version()


def list_program(module: bytes) -> Listing:
    """Declines a program that the installed TensorFlow cannot read."""
    return isolation.call(_list, module, ops=())


def downgrade(module: bytes, version: str) -> bytes:
    """The program for an older StableHLO. Declines one that needs more, and names the op."""
    return isolation.call(_downgrade, module, version, ops=())


def dimension_numbers(kind: str, message: bytes) -> dict[str, Any]:
    """The fields of XLA's `DotDimensionNumbers` or the like."""
    tf_import.tensorflow()
    from google.protobuf.message import DecodeError
    from tensorflow.compiler.xla import xla_data_pb2

    try:
        parsed = getattr(xla_data_pb2, f"{kind}DimensionNumbers").FromString(message)
    except DecodeError:
        raise Declined("its dimension numbers are damaged") from None
    fields = {field.name: getattr(parsed, field.name) for field in parsed.DESCRIPTOR.fields}
    return {name: v if isinstance(v, int) else list(v) for name, v in fields.items()}


def _stablehlo() -> Any:
    from tensorflow.compiler.mlir.stablehlo import stablehlo

    return stablehlo


def _text(module: bytes) -> str:
    """Without source locations."""
    # `tf.mlir.experimental.run_pass_pipeline` is this function, for text alone.
    from tensorflow.python import _pywrap_mlir

    try:
        program = _stablehlo().deserialize_portable_artifact_str(module)
        return _pywrap_mlir.ExperimentalRunPassPipeline(program, "", False)
    except (ValueError, tf_import.tensorflow().errors.OpError):
        if uses_shardy(module):
            raise Declined("it has Shardy's annotations, which TensorFlow cannot print") from None
        raise Declined("the installed TensorFlow cannot read it") from None


def _list(module: bytes) -> Listing:
    if "@main" not in (text := _text(module)):
        raise Declined("it has no function named main")
    names = (
        name.removeprefix("stablehlo.") + target.replace('"', "") * name.endswith(("_call", "site"))
        for name, target in _OPERATION.findall(text)
        if not name.startswith(_STRUCTURE)
    )
    counts = sorted(Counter(names).items(), key=lambda item: (-item[1], item[0]))
    is_partitioned = bool(re.search(r"mhlo\.num_partitions = (?!1 )", text))
    return Listing(dict(counts), is_partitioned, "!stablehlo.token" in text)


def _downgrade(module: bytes, version: str) -> bytes:
    """Through text, since the MLIR of older releases cannot read today's source locations.

    A composite becomes a call of its decomposition: those that know it fail on its free dimensions.
    """
    program, stderr = _COMPOSITE.sub(r"= func.call \2(\1) :", _text(module)), os.dup(2)
    with tempfile.TemporaryFile() as log:  # MLIR names the op only there.
        os.dup2(log.fileno(), 2)
        try:
            return _stablehlo().serialize_portable_artifact_str(program, version)
        except ValueError:
            log.seek(0)
            found = re.search(
                r"'(?:vhlo|stablehlo)\.(\w+?)(?:_v\d+)?'|'(\w+\.\w+)'",
                log.read().decode(errors="replace"),
            )
            what = f"its {found[1] or found[2]}" if found else "one of its types or attributes"
            raise Declined(f"StableHLO {version} cannot express {what}") from None
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
