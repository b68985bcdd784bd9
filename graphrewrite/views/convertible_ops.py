"""The ops that `convert` is known to take to ONNX, for advice that runs no converter."""

import re

from graphrewrite import ops

_STRUCTURE = (
    *(ops.PLACEHOLDERS, ops.CONSTANTS, ops.VARIABLES, ops.VARIABLE_READS, ops.FUNCTIONAL_OPS),
    *(ops.V1_CONTROL_FLOW, ops.PASS_THROUGH, ops.DEBUG_OPS, ops.SHAPE_ONLY_READERS, ops.MOVES),
)
_ARITHMETIC = (
    *(ops.ELEMENTWISE, ops.BIAS_ADDS, ops.REDUCTIONS, ops.FUSED_BATCH_NORMS, ops.CONTRACTIONS),
    *(ops.POOLS, ops.RESIZES, ops.IMMUTABLE_TABLES),
)
_OTHERS = """ArgMax ArgMin AudioSpectrogram CombinedNonMaxSuppression CropAndResize CudnnRNNV3
    Cumsum DenseBincount DeviceIndex IRFFT IdentityN LRN LogSoftmax LookupTableFindV2 MatrixBandPart
    Mfcc NoOp NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4 OneHot RFFT Range
    ScatterNd Softmax SparseToDense TensorArrayGatherV3 TensorArrayReadV3 TensorArrayScatterV3
    TensorArraySizeV3 TensorArrayV3 TensorArrayWriteV3 TensorListFromTensor TensorListGetItem
    TensorListReserve TensorListSetItem TensorListStack TensorScatterAdd TensorScatterUpdate TopKV2
    UnsortedSegmentSum Where""".split()  # noqa: SIM905

PREPROCESSING = re.compile(
    r"(Parse|Decode|String|(Static)?Regex|Unicode|Substr|AsString|Sparse(?!ToDense|Apply)|Ragged"
    r"|Unique|Bincount|LookupTableSize).*"
)
"""Ops on text, and the sparse ops that follow them."""

CONVERTIBLE = frozenset(
    op
    for family in (*_STRUCTURE, *_ARITHMETIC, _OTHERS)
    for op in family
    if not PREPROCESSING.fullmatch(op)
) - {"Conv", "Mod", "ResizeArea", *ops.CASES}
