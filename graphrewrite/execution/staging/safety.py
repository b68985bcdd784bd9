"""Finds what a model would do to the world outside its process."""

import re
from collections.abc import Iterable, Iterator

from graphrewrite.errors import UsageError
from graphrewrite.execution.options import Options
from graphrewrite.execution.staging.files import Files
from graphrewrite.execution.staging.scope import Scope, describe
from graphrewrite.execution.staging.stage import Stage
from graphrewrite.ir.core.function import Function
from graphrewrite.ir.core.node import Node
from graphrewrite.ir.query.node_facts import inputs_by_port
from graphrewrite.ir.types.attr_names import API_IMPLEMENTS

_WRITES = "writes files"
_READS = "reads files that may lie outside its folder"

# Always, whatever the operands.
_HAZARDS = {
    _WRITES: re.compile(
        r"WriteFile|Save(V2|Slices|Dataset|DatasetV2)?|MergeV2Checkpoints|CreateSummary.*Writer"
        r"|.*DatasetToTFRecord|SnapshotDataset(V2)?|DumpTensor|CalibrationStatisticsSaver"
    ),
    _READS: re.compile(r"ReaderRead.*|.*SqlDataset|ImmutableConst|RecordInput|Skipgram"),
    "calls Python": re.compile(r"(Eager)?PyFunc(Stateless)?"),
    "talks to other processes": re.compile(
        r"(Try)?Rpc.*|DataServiceDataset.*|RegisterDataset.*|DistributedSave|_?(Host)?(Send|Recv)"
    ),
    "runs a graph that cannot be inspected": re.compile(r"DatasetFromGraph"),
}
# Ops that read the files which their operands with these names give.
_READERS = re.compile(
    r"ReadFile|.*MatchingFiles.*|InitializeTableFromTextFile.*|(DTensor)?Restore(V2|Slice)?"
    r"|LoadAndRemapMatrix|GenerateVocabRemapping|LoadDataset|.*Snapshot.*Dataset.*"
    r"|.*(CSV|LMDB|FixedLengthRecord|TFRecord|TextLine)Dataset.*"
)
_PATH_OPERAND = re.compile(r"filenames?|(file_)?patterns?|prefix|.*(path|_file|_dir)")


def refusals(stages: Iterable[Stage]) -> Iterator[str]:
    """Why these models are not run without permission, once for each kind of hazard."""
    reported = set()
    for stage in stages:
        for hazard, node in _hazards(stage).items():
            if hazard not in reported:
                reported.add(hazard)
                yield (
                    f"{stage.name} {hazard} ({node.op} {describe(node)}), so it is only run "
                    "with --allow_unsafe"
                )


def prepare_safely(stage: Stage, options: Options, other: Stage | None = None) -> None:
    """Prepares a stage, alike with `other`. Raises `UsageError` if it may not be run."""
    stage.prepare(other or stage, options.seed)
    for refusal in () if options.allow_unsafe else refusals([stage]):
        raise UsageError(f"{refusal}.")


def _hazards(stage: Stage) -> dict[str, Node]:
    """Each kind of hazard in what would be run, with the first node that poses it."""
    model, whole = stage.model, stage.whole
    # One entry may feed the very tensor that another computes, so each has its own scope.
    scopes = [stage.loading, *(Scope.of(model, [entry]) for entry in stage.entries)]
    scopes.append(Scope(model, (), functions=_implicitly_called(whole)))
    found: dict[str, Node] = {}
    for scope in scopes:
        for node in scope.nodes:
            for hazard in _hazards_of(node, whole, stage.files):
                if hazard not in found and scope.can_run(node):
                    found[hazard] = node
    return found


def _implicitly_called(scope: Scope) -> list[Function]:
    """Functions that TensorFlow may run uncalled: gradients, and those of one `api_implements`."""
    interfaces = {function.attrs.get(API_IMPLEMENTS) for function in scope.functions} - {None}
    differentiates = bool(scope.find("SymbolicGradient"))
    functions = scope.model.functions.values()
    return [f for f in functions if differentiates or f.attrs.get(API_IMPLEMENTS) in interfaces]


def _hazards_of(node: Node, scope: Scope, files: Files) -> Iterator[str]:
    yield from (hazard for hazard, ops in _HAZARDS.items() if ops.fullmatch(node.op))
    attrs = node.attrs
    match node.op:
        case op if _READERS.fullmatch(op):
            ports = inputs_by_port(node)
            paths = [v for port in ports if _PATH_OPERAND.fullmatch(port) for v in ports[port]]
            if any(files.own_files(value) is None for value in paths):
                yield _READS
        case "CacheDataset" | "CacheDatasetV2":
            filename = scope.constant(node.inputs[1]) if len(node.inputs) > 1 else None
            if filename is None or any(filename.flat):
                yield _WRITES
        case "PrintV2" if str(attrs.get("output_stream")).startswith("file://"):
            yield _WRITES
        case op if op.startswith("Debug") and attrs.get("debug_urls"):
            yield _WRITES
        case "FixedUnigramCandidateSampler" if attrs.get("vocab_file"):
            yield _READS
        case "DecodeProtoV2" | "EncodeProto":
            if not str(attrs.get("descriptor_source")).startswith(("local://", "bytes://")):
                yield _READS
