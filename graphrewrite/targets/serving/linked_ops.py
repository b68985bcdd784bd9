"""The ops that a stock TensorFlow Serving is built with."""

from __future__ import annotations

from graphrewrite.runtime import tf_import

# Those of TensorFlow Text 2.20, besides the ones whose names start with "TFText>".
_TEXT_OPS = frozenset(
    """CaseFoldUTF8 ConstrainedSequence FastBertNormalize FastWordpieceTokenizeWithOffsets
    FindSourceOffsets MaxSpanningTree NormalizeUTF8 NormalizeUTF8WithOffsetsMap PhraseTokenize
    RegexSplitWithOffsets RougeL SentenceFragments SentenceFragmentsV2 SentencepieceDetokenizeOp
    SentencepieceIdToStringOp SentencepieceOp SentencepieceStringToIdOp SentencepieceTokenizeOp
    SentencepieceTokenizeWithOffsetsOp SentencepieceVocabSizeOp SplitMergeTokenizeWithOffsets
    TokenizerFromLogits UnicodeScriptTokenizeWithOffsets WhitespaceTokenizeWithOffsets
    WordpieceTokenizeWithOffsets""".split()  # noqa: SIM905
)
_DECISION_FOREST_OPS = frozenset(
    {"SimpleMLCreateModelResource", "SimpleMLLoadModelFromPathWithHandle"}
    | {"SimpleMLInferenceOp", "SimpleMLInferenceOpWithHandle", "SimpleMLLoadModelFromPath"}
    | {"SimpleMLInferenceLeafIndexOpWithHandle"}
)
_HIDDEN_OPS = frozenset({"HostConst", "QuantizedConcatV2", "StochasticCastToInt"})
PYTHON_OPS = frozenset({"EagerPyFunc", "PyFunc", "PyFuncStateless"})


def is_extra_op(op: str) -> bool:
    """Whether the server has an op from another package than TensorFlow."""
    return op in _TEXT_OPS or op in _DECISION_FOREST_OPS or op.startswith("TFText>")


def is_core_op(op: str) -> bool:
    """Whether a registered op is TensorFlow's own, and not from a library that Python loaded."""
    is_internal = op.startswith(("_", "Xla")) or op in _HIDDEN_OPS
    return is_internal or hasattr(tf_import.tensorflow().raw_ops, op)
