"""Reads the domain of an input off the ops that use it."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from graphrewrite.execution.inputs import domains, examples
from graphrewrite.execution.inputs.domains import Domain
from graphrewrite.execution.inputs.shape_demands import ShapeDemands
from graphrewrite.execution.staging.files import Files
from graphrewrite.execution.staging.scope import Scope
from graphrewrite.execution.walks import reachable
from graphrewrite.ir.core.module import checkpoint_of
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.core.value import Value
from graphrewrite.ir.types.dtypes import DType
from graphrewrite.ops import ADDS, COMPARISONS, ELEMENTWISE, GATHERS, RESHAPES, SHAPE_READERS
from graphrewrite.runtime.worker.messages import Array

_ALL = slice(None)
# Ops that rearrange or select elements: which inputs they take them from, and to which outputs.
_DATA_MOVEMENT: dict[str, tuple[slice, slice]] = {
    **dict.fromkeys(
        (
            *RESHAPES, *GATHERS, "Cast", "StridedSlice", "Slice", "Transpose", "Tile", "Pad",
            "PadV2", "ReverseV2", "BroadcastTo", "GatherNd", "Unique", "UniqueV2", "StringLower",
            "StringStrip", "StaticRegexReplace", "TensorListFromTensor", "TensorListGetItem",
        ),
        (slice(1), slice(1)),
    ),
    **dict.fromkeys(("Unpack", "SplitV", "DynamicPartition"), (slice(1), _ALL)),
    **dict.fromkeys(("Pack", "ConcatV2"), (_ALL, _ALL)),
    **dict.fromkeys(("Select", "SelectV2", "Split"), (slice(1, None), _ALL)),
    **dict.fromkeys(
        ("SparseToDense", "TensorArrayScatterV3", "TensorArrayReadV3"), (slice(2, 3), _ALL)
    ),
    **dict.fromkeys(("SparseFillEmptyRows", "SparseReorder"), (slice(1, 2), slice(1, 2))),
    "RaggedTensorToTensor": (slice(1, 2), _ALL),
}  # fmt: skip
_MOVES_NOTHING: tuple[slice, slice] = (slice(0), slice(0))
_CODECS = {
    "DecodeJpeg": "jpeg",
    "DecodeAndCropJpeg": "jpeg",
    "ExtractJpegShape": "jpeg",
    "DecodePng": "png",
    "DecodeGif": "png",  # The op takes any still image too.
    "DecodeImage": "png",
    "DecodeBmp": "bmp",
}
_CLAMPS = frozenset({"Minimum", "Maximum", "ClipByValue", "FloorMod"})
# A large integer does no harm in these, while as a size or a count it takes all memory or time.
_ID_ARITHMETIC = ADDS | {
    *("Sub", "Mul", "FloorDiv", "Neg", "Abs", "Minimum", "Maximum"),
    *("BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift"),
}
_ID_READERS = SHAPE_READERS | {
    *("FloorMod", "Mod", "TruncateMod", "ClipByValue", "AsString", "Bucketize", "ZerosLike"),
    *("LookupTableFind", "LookupTableFindV2", "SparseCross", "SparseCrossHashed"),
}
_FINITENESS_TESTS = frozenset({"IsNan", "IsInf", "IsFinite"})
_FLOAT_ARITHMETIC = ELEMENTWISE - COMPARISONS - _FINITENESS_TESTS
_WORDS_PER_BUCKET = 8  # Enough to hit nearly every bucket.
_MAX_NESTING = 6
_MAX_VOCABULARY = 2**16


class DomainInference:
    """Finds domains for one entry. Tables are filled outside it, in the scope `whole`."""

    def __init__(self, scope: Scope, whole: Scope, files: Files) -> None:
        self._scope = scope
        self._whole = whole
        self._files = files
        self._demands = ShapeDemands(scope)
        self._nesting = 0

    def domain(self, value: Value) -> Domain:
        """What the readers of a value show about the values that they accept."""
        domain = Domain()
        if self._nesting < _MAX_NESTING:  # A loop can feed a parser with its own result.
            self._nesting += 1
            for node, index in self._uses(value):
                # This only gathers hints, so a malformed node is left for TensorFlow to reject.
                with contextlib.suppress(LookupError, TypeError, ValueError):
                    self._learn(node, index, domain)
            domain.shape = self._demands.of(value)
            domain.takes_large_ids = self._takes_large_ids(value)
            domain.is_tested_for_finiteness = self._is_tested_for_finiteness(value)
            domain.is_mask &= bool(value.dtype and value.dtype.is_integer) and not domain.limit
            domain.boundaries = list(dict.fromkeys(domain.boundaries))
            self._nesting -= 1
        return domain

    def _uses(self, value: Value) -> Iterator[tuple[Node, int]]:
        """The readers of the value's elements, wherever those are moved."""
        readers = self._scope.readers
        moved = reachable(
            [value], lambda v: (w for use in readers(v) for w in _moved_to(*use) or ())
        )
        return (use for each in moved for use in readers(each) if _moved_to(*use) is None)

    def _readers_through(self, value: Value, is_passed: Callable[[Node], bool]) -> list[Node]:
        """The readers of the value's elements, and of the results of those that `is_passed`."""
        readers = functools.cache(lambda each: [node for node, _ in self._uses(each)])
        values = reachable([value], lambda v: (n.outputs[0] for n in readers(v) if is_passed(n)))
        return [node for each in values for node in readers(each) if not is_passed(node)]

    def _takes_large_ids(self, value: Value) -> bool:
        """Whether an integer is only hashed, looked up, reduced modulo a number or returned."""
        if not (value.dtype and value.dtype.is_integer):
            return False
        harmless = _ID_READERS if self._scope.has_loops else _ID_READERS | COMPARISONS
        return all(node.op in harmless for node in self._readers_through(value, _is_id_arithmetic))

    def _is_tested_for_finiteness(self, value: Value) -> bool:
        """Whether floats reach such a test one by one, perhaps after they are scaled."""
        if not (value.dtype and value.dtype.is_floating):
            return False
        readers = self._readers_through(value, lambda node: node.op in _FLOAT_ARITHMETIC)
        return any(map(self._tests_finiteness, readers))

    def _tests_finiteness(self, node: Node) -> bool:
        if node.op not in COMPARISONS or len(node.inputs) != 2:
            return node.op in _FINITENESS_TESTS
        left, right = map(self._scope.origins, node.inputs)
        constants = (each for each in map(self._scope.constant, node.inputs) if each is not None)
        return left == right or any(c.dtype.kind == "f" and np.isinf(c).any() for c in constants)

    def _learn(self, node: Node, index: int, domain: Domain) -> None:
        if limit := self._limit(node, index):
            domain.limit = min(limit, domain.limit or limit)
        elif node.op in COMPARISONS:
            domain.boundaries += boundaries_in(self._scope.constant(node.inputs[1 - index]))
        elif node.op in ("LookupTableFind", "LookupTableFindV2") and index == 1:
            domain.vocabulary += self._vocabulary(node)
        elif node.op == "Sub" and index == 1 and DType(node.attrs["T"]).is_floating:
            domain.is_mask |= boundaries_in(self._scope.constant(node.inputs[0])) == [1]
        elif index == 0:
            domain.cases += self._cases(node)
            domain.encoding = domain.encoding or self._encoding(node)

    def _cases(self, node: Node) -> Iterable[Any]:
        match node.op:
            case "Bucketize":
                boundaries = node.attrs["boundaries"]
                return [boundaries[0] - 1, *boundaries]
            case op if op.startswith("StringToHashBucket"):
                count = min(node.attrs["num_buckets"] * _WORDS_PER_BUCKET, _MAX_VOCABULARY)
                return (b"%d" % number for number in range(count))
            case "AsString":
                return map(int, self.domain(node.outputs[0]).cases)
            case op if op in _CLAMPS and DType(node.attrs["T"]).is_integer:
                clamped = self.domain(node.outputs[0])
                return range(min(clamped.limit or 0, _MAX_VOCABULARY)) or clamped.cases
        return ()

    def _limit(self, node: Node, index: int) -> int | None:
        match node.op, index:
            case "Gather" | "GatherV2" | "ResourceGather", 1:
                return self._scope.gathered_size(node)
            case "ResourceScatterAdd" | "ResourceScatterUpdate" | "ScatterUpdate", 1:
                return self._scope.static_dims(node.inputs[0])[0]
            case "SparseSoftmaxCrossEntropyWithLogits" | "InTopK" | "InTopKV2", 1:
                return self._scope.static_dims(node.inputs[0])[-1]
            case "OneHot", 0:
                return self._integer(node.inputs[1])
            case op, 1 if op.startswith("UnsortedSegment"):
                return self._integer(node.inputs[2])
        return None

    def _encoding(self, node: Node) -> domains.Encoding | None:
        attrs, outputs = node.attrs, node.outputs
        match node.op:
            case op if op in examples.PARSERS:
                return examples.read_example(node, self._scope, self.domain)
            case op if op in _CODECS:
                channels = attrs.get("channels") if _CODECS[op] == "bmp" else 0
                return domains.Image(_CODECS[op], channels or 3)
            case "DecodeWav":
                samples = attrs["desired_samples"]
                return domains.Wav(max(attrs["desired_channels"], 1), max(samples, 0) or 16000)
            case "DecodeBase64":
                return domains.Base64(self.domain(outputs[0]))
            case "DecodeRaw":
                sizes = [size for size in self.domain(outputs[0]).shape or () if size]
                return domains.Raw(attrs["out_type"].numpy, int(np.prod(sizes)) if sizes else None)
            case "StringToNumber" | "DecodeCSV":
                columns = [(DType(v.dtype or 0).numpy, self.domain(v)) for v in outputs]
                return domains.Fields(tuple(columns), attrs.get("field_delim", ",").encode())  # type: ignore[arg-type]
            case "StringSplit" | "StringSplitV2":
                separator = self._scope.constant(node.inputs[1])
                text = b"" if separator is None else separator.item()
                return domains.Words(self.domain(outputs[1]), text or b" ")
        return None

    def _vocabulary(self, lookup: Node) -> list[Any]:
        keys: list[Any] = []
        for table in self._scope.origins(lookup.inputs[0]):
            for node, _ in self._whole.readers(table):
                if node.op.startswith("InitializeTableFromTextFile"):
                    keys += self._words_in_file(node, lookup.inputs[1].dtype)
                elif node.op.startswith(("InitializeTable", "LookupTableImport")):
                    stored = self._whole.constant(node.inputs[1])
                    keys += self._saved_keys() if stored is None else stored.ravel().tolist()
        del keys[_MAX_VOCABULARY // 2 : -_MAX_VOCABULARY // 2]  # Both ends stay.
        return keys

    def _words_in_file(self, initializer: Node, dtype: DType | None) -> list[Any]:
        column, delimiter = initializer.attrs["key_index"], initializer.attrs["delimiter"].encode()
        paths = self._files.own_files(initializer.inputs[1]) or ()
        lines = [line for p in paths if p.is_file() for line in p.read_bytes().splitlines()]
        if column == -1:  # The key is the line's number.
            return list(range(len(lines)))
        words = lines if column < 0 else [line.split(delimiter)[column] for line in lines]
        return list(words) if dtype is DType.STRING else list(map(int, words))

    def _saved_keys(self) -> list[Any]:
        """The keys of all tables that are restored from the checkpoint."""
        checkpoint = checkpoint_of(self._scope.model)
        names = [name for name in checkpoint.keys() if name.endswith("-keys")]  # noqa: SIM118
        return [key for name in names for key in checkpoint[name].numpy().ravel().tolist()]

    def _integer(self, value: Value) -> int:
        return int(self._scope.constant(value))  # type: ignore[arg-type]


def _moved_to(node: Node, slot: int) -> Sequence[Value] | None:
    """The results that the elements of an input are moved to; None if the node uses them."""
    sources, results = _DATA_MOVEMENT.get(node.op, _MOVES_NOTHING)
    return node.outputs[results] if slot in range(len(node.inputs))[sources] else None


def _is_id_arithmetic(node: Node) -> bool:
    return node.op in _ID_ARITHMETIC and node.outputs[0].dtype in (DType.INT32, DType.INT64)


def boundaries_in(constant: Array | None) -> list[Any]:
    """The few strings or finite numbers in a constant."""
    if constant is None or constant.size > 16 or constant.dtype.kind not in "Oiuf":
        return []
    values = constant.ravel().tolist()
    return [value for value in values if isinstance(value, bytes) or np.isfinite(value)]
