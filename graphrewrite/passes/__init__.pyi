from .batching.add_batching import AddBatching
from .batching.remove_batching import RemoveBatching
from .cleanup.merge_duplicates import MergeDuplicates
from .cleanup.prune import Prune
from .cleanup.remove_identities import RemoveIdentities
from .cleanup.strip_debug_ops import StripDebugOps
from .compatibility.default_attrs import AddDefaultAttrs, StripDefaultAttrs
from .compatibility.fuse_dilated_convs import FuseDilatedConvs
from .compatibility.lower_cudnn_rnns import LowerCudnnRnns
from .compatibility.lower_grouped_convs import LowerGroupedConvs
from .compatibility.lower_tensor_lists import LowerTensorLists
from .compatibility.lower_uncommon_ops import LowerUncommonOps
from .control_flow.fold_branches import FoldBranches
from .control_flow.raise_tf1_loops import RaiseTf1Loops
from .control_flow.sink_into_branches import SinkIntoBranches
from .devices.assign_const_devices import AssignConstDevices
from .devices.bypass_onednn import BypassOnednn
from .devices.clear_devices import ClearDevices
from .devices.fold_device_index import FoldDeviceIndex
from .devices.move_channels_last import MoveChannelsLast
from .devices.move_to_cpu import MoveToCpu
from .devices.remap_devices import RemapDevices
from .devices.set_device import SetDevice
from .folding.fold_batch_norms import FoldBatchNorms
from .folding.fold_constants import FoldConstants
from .folding.fold_fake_quants import FoldFakeQuants
from .folding.fold_input_norms import FoldInputNorms
from .folding.simplify_convs import SimplifyConvs
from .folding.simplify_ops import SimplifyOps
from .functions.inline_functions import InlineFunctions
from .functions.select_implementations import SelectImplementations
from .fusion.canonicalize import Canonicalize
from .fusion.fuse_attention import FuseAttention
from .fusion.fuse_embeddings import FuseEmbeddings
from .fusion.fuse_rnns import FuseRnns
from .fusion.merge_shapes import MergeShapes
from .fusion.simplify_gelus import SimplifyGelus
from .fusion.simplify_layer_norms import SimplifyLayerNorms
from .fusion.simplify_prelus import SimplifyPrelus
from .graph_transforms.edit_nodes import (
    BackportConcat,
    RemoveAttribute,
    RenameAttribute,
    RenameNode,
    RenameOp,
)
from .graph_transforms.flatten_atrous_convs import FlattenAtrousConvs
from .graph_transforms.order_and_names import ObfuscateNames, SortByExecutionOrder
from .graph_transforms.quantize import QuantizeWeights, RoundWeights
from .graph_transforms.remove_nodes import RemoveControlDependencies, RemoveNodes
from .graph_transforms.strip_unused_nodes import StripUnusedNodes
from .grappler import Grappler
from .interface.add_signature import AddSignature
from .interface.bind_inputs import BindInputs
from .interface.chain import Append, Prepend
from .interface.expose import Expose
from .interface.extract import Extract
from .interface.free_batch import FreeBatch
from .interface.keep_signatures import KeepSignatures
from .interface.rename_inputs import RenameInputs
from .interface.rename_outputs import RenameOutputs
from .interface.rename_signatures import RenameSignatures
from .interface.set_input_shapes import SetInputShapes
from .lowering.lower_combined_nms import LowerCombinedNms
from .lowering.lower_feature_ops import LowerFeatureOps
from .lowering.lower_signal_ops import LowerSignalOps
from .lowering.lower_sparse_ops import LowerSparseOps
from .lowering.lower_tables import LowerTables
from .lowering.raise_tf1_conds import RaiseTf1Conds
from .motion.hoist_slices import HoistSlices
from .motion.sink_tiles import SinkTiles
from .motion.skip_padding import SkipPadding
from .precision.compress_weights import CompressWeights
from .precision.convert_precision import ConvertPrecision
from .precision.quantize import Quantize
from .presets.portable import Portable
from .presets.prepare import Prepare
from .presets.serve import Serve
from .serving.add_top_k import AddTopK
from .serving.add_warmup import AddWarmup
from .serving.bundle_assets import BundleAssets
from .serving.decode_images import DecodeImages
from .serving.expose_state import ExposeState
from .serving.parse_examples import ParseExamples
from .serving.set_tags import SetTags
from .serving.unparse_examples import UnparseExamples
from .stablehlo.downgrade_xla_modules import DowngradeXlaModules
from .stablehlo.open_xla_modules import OpenXlaModules
from .weights.freeze_variables import FreezeVariables
from .weights.load_weights import LoadWeights
from .weights.repair_variables import RepairVariables
from .weights.store_weights import StoreWeights
from .xla.compile_with_xla import CompileWithXla
from .xla.form_xla_clusters import FormXlaClusters
from .xla.strip_xla import StripXla

__all__ = [
    "AddBatching",
    "AddDefaultAttrs",
    "AddSignature",
    "AddTopK",
    "AddWarmup",
    "Append",
    "AssignConstDevices",
    "BackportConcat",
    "BindInputs",
    "BundleAssets",
    "BypassOnednn",
    "Canonicalize",
    "ClearDevices",
    "CompileWithXla",
    "CompressWeights",
    "ConvertPrecision",
    "DecodeImages",
    "DowngradeXlaModules",
    "Expose",
    "ExposeState",
    "Extract",
    "FlattenAtrousConvs",
    "FoldBatchNorms",
    "FoldBranches",
    "FoldConstants",
    "FoldDeviceIndex",
    "FoldFakeQuants",
    "FoldInputNorms",
    "FormXlaClusters",
    "FreeBatch",
    "FreezeVariables",
    "FuseAttention",
    "FuseDilatedConvs",
    "FuseEmbeddings",
    "FuseRnns",
    "Grappler",
    "HoistSlices",
    "InlineFunctions",
    "KeepSignatures",
    "LoadWeights",
    "LowerCombinedNms",
    "LowerCudnnRnns",
    "LowerFeatureOps",
    "LowerGroupedConvs",
    "LowerSignalOps",
    "LowerSparseOps",
    "LowerTables",
    "LowerTensorLists",
    "LowerUncommonOps",
    "MergeDuplicates",
    "MergeShapes",
    "MoveChannelsLast",
    "MoveToCpu",
    "ObfuscateNames",
    "OpenXlaModules",
    "ParseExamples",
    "Portable",
    "Prepare",
    "Prepend",
    "Prune",
    "Quantize",
    "QuantizeWeights",
    "RaiseTf1Conds",
    "RaiseTf1Loops",
    "RemapDevices",
    "RemoveAttribute",
    "RemoveBatching",
    "RemoveControlDependencies",
    "RemoveIdentities",
    "RemoveNodes",
    "RenameAttribute",
    "RenameInputs",
    "RenameNode",
    "RenameOp",
    "RenameOutputs",
    "RenameSignatures",
    "RepairVariables",
    "RoundWeights",
    "SelectImplementations",
    "Serve",
    "SetDevice",
    "SetInputShapes",
    "SetTags",
    "SimplifyConvs",
    "SimplifyGelus",
    "SimplifyLayerNorms",
    "SimplifyOps",
    "SimplifyPrelus",
    "SinkIntoBranches",
    "SinkTiles",
    "SkipPadding",
    "SortByExecutionOrder",
    "StoreWeights",
    "StripDebugOps",
    "StripDefaultAttrs",
    "StripUnusedNodes",
    "StripXla",
    "UnparseExamples",
]
