"""Lists the attributes that each operator's handler accepts, and rejects all others.

Every attribute of an operator's schema is in one of the three tables.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from nbuild.frontend.onnx.node import Attributes, OnnxNode, decode_attribute

_WINDOW = "auto_pad kernel_shape pads strides"
_CONV = f"{_WINDOW} dilations group"
_POOL = f"{_WINDOW} ceil_mode dilations"
_RECURRENT = "activation_alpha activation_beta activations clip direction hidden_size"
_ATTENTION = "mask_filter_value num_heads scale unidirectional"


def _expand_table(standard: Mapping[str, str], microsoft: Mapping[str, str]) -> dict[str, set[str]]:
    """Map each operator to its attributes. Keys and values are space-separated lists of names."""
    table = defaultdict(set)
    for prefix, rows in (("", standard), ("com.microsoft.", microsoft)):
        for operators, attributes in rows.items():
            for operator in operators.split():
                table[prefix + operator].update(attributes.split())
    return dict(table)


# The handler reads these, and raises ValueError for a value that it does not implement.
IMPLEMENTED = _expand_table(
    standard={
        "ArgMax ArgMin": "axis keepdims select_last_index",
        "AveragePool": f"{_POOL} count_include_pad",
        "BatchNormalization": "epsilon momentum training_mode",
        "Bernoulli Multinomial": "dtype seed",
        "BitCast Cast": "to",
        "BitShift": "direction",
        "Celu Elu LeakyRelu Swish ThresholdedRelu": "alpha",
        "Clip": "max min",
        "Col2Im": "dilations pads strides",
        "Compress Concat Flatten Gather GatherElements OneHot Scatter": "axis",
        "ConcatFromSequence": "axis new_axis",
        "Constant": "sparse_value value value_float value_floats value_int value_ints",
        "ConstantOfShape": "value",
        "Conv ConvInteger QLinearConv": _CONV,
        "ConvTranspose": f"{_CONV} output_padding output_shape",
        "CumProd CumSum": "exclusive reverse",
        "DFT": "axis inverse onesided",
        "DeformConv": "dilations group kernel_shape offset_group pads strides",
        "DepthToSpace SpaceToDepth": "blocksize mode",
        "DequantizeLinear": "axis block_size output_dtype",
        "Dropout": "seed",
        "Einsum": "equation",
        "EyeLike": "dtype k",
        "GRU": f"{_RECURRENT} layout linear_before_reset",
        "GatherND": "batch_dims",
        "Gelu": "approximate",
        "Gemm": "alpha beta transA transB",
        "GlobalLpPool": "p",
        "GridSample": "align_corners mode padding_mode",
        "GroupNormalization": "epsilon num_groups stash_type",
        "HardSigmoid": "alpha beta",
        "Hardmax LogSoftmax Softmax": "axis",
        "If": "else_branch then_branch",
        "InstanceNormalization": "epsilon",
        "IsInf": "detect_negative detect_positive",
        "LRN": "alpha beta bias size",
        "LSTM": f"{_RECURRENT} input_forget layout",
        "LayerNormalization RMSNormalization SimplifiedLayerNormalization": (
            "axis epsilon stash_type"
        ),
        "Loop": "body",
        "LpNormalization": "axis p",
        "LpPool": f"{_POOL} p",
        "MaxPool": f"{_POOL} storage_order",
        "MaxRoiPool": "pooled_shape spatial_scale",
        "MaxUnpool": "kernel_shape pads strides",
        "MelWeightMatrix": "output_datatype",
        "Mod": "fmod",
        "Multinomial": "sample_size",
        "NonMaxSuppression": "center_point_box",
        "Pad": "mode pads value",
        "QuantizeLinear": "axis block_size output_dtype precision",
        "RNN": f"{_RECURRENT} layout",
        "RandomNormal RandomNormalLike": "dtype mean scale seed",
        "RandomNormal RandomUniform": "shape",
        "RandomUniform RandomUniformLike": "dtype high low seed",
        "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
        "ReduceSum ReduceSumSquare": "axes keepdims noop_with_empty_axes",
        "Reshape": "allowzero",
        "Resize": "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside "
        "extrapolation_value keep_aspect_ratio_policy mode nearest_mode",
        "ReverseSequence": "batch_axis time_axis",
        "RoiAlign": "coordinate_transformation_mode mode output_height output_width "
        "sampling_ratio spatial_scale",
        "STFT": "onesided",
        "Scan": "body directions num_scan_inputs scan_input_axes scan_input_directions "
        "scan_output_axes scan_output_directions",
        "ScatterElements": "axis reduction",
        "ScatterND": "reduction",
        "Selu": "alpha gamma",
        "Shape": "end start",
        "Shrink": "bias lambd",
        "Slice": "axes ends starts",
        "Split": "axis num_outputs split",
        "SplitToSequence": "axis keepdims",
        "Squeeze Unsqueeze": "axes",
        "TensorScatter": "axis mode",
        "TfIdfVectorizer": "max_gram_length max_skip_count min_gram_length mode ngram_counts "
        "ngram_indexes pool_int64s weights",
        "TopK": "axis k largest",
        "Transpose": "perm",
        "Trilu": "upper",
        "Unique": "axis sorted",
        "Upsample": "mode scales",
    },
    microsoft={
        "Attention": f"{_ATTENTION} qkv_hidden_sizes",
        "DequantizeLinear QLinearConcat QuantizeLinear": "axis",
        "DynamicQuantizeLSTM": f"{_RECURRENT} input_forget",
        "EmbedLayerNormalization QEmbedLayerNormalization": "epsilon",
        "FusedConv": f"{_CONV} activation activation_params",
        "FusedGemm": "activation activation_alpha activation_beta activation_gamma alpha beta "
        "transA transB",
        "FusedMatMul": "alpha transA transB transBatchA transBatchB",
        "GatherBlockQuantized": "bits block_size gather_axis quantize_axis",
        "GridSample": "align_corners mode padding_mode",
        "GroupQueryAttention": "causal do_rotary kv_num_heads local_window_size num_heads "
        "rotary_interleaved scale smooth_softmax softcap",
        "MatMulNBits": "K N bits block_size",
        "MultiHeadAttention QAttention": _ATTENTION,
        "NhwcMaxPool": _POOL,
        "QGemm TransposeMatMul": "alpha transA transB",
        "QLinearAveragePool": f"{_WINDOW} ceil_mode channels_last count_include_pad",
        "QLinearConv": f"{_CONV} channels_last",
        "QLinearGlobalAveragePool": "channels_last",
        "QLinearLeakyRelu QuickGelu": "alpha",
        "QLinearSoftmax": "axis opset",
        "RotaryEmbedding": "interleaved num_heads rotary_embedding_dim",
        "SkipLayerNormalization SkipSimplifiedLayerNormalization": "epsilon",
    },
)

# The handler's result is correct for every value of these.
WITHOUT_EFFECT = _expand_table(
    standard={
        "BatchNormalization": "spatial",  # implied by the shape of the scale
        "Cast CastLike": "round_mode saturate",  # for float8 outputs, which are rejected
        "Dropout": "ratio",  # before opset 12, which has no training mode
        "Optional": "type",  # of an absent value
        "QuantizeLinear": "saturate",  # for float8 outputs, which are rejected
        "Range": "stash_type",  # the handler computes in float64
        "SequenceEmpty": "dtype",  # of an empty sequence
        "TopK": "sorted",  # 0 permits any order
    },
    microsoft={
        "Attention": "rotary_embedding_dim",  # for do_rotary, which is rejected
        "EmbedLayerNormalization": "mask_index_type",  # for shape inference
        # For q_norm_weight and k_norm_weight, which are rejected.
        "GroupQueryAttention": "k_norm_epsilon q_norm_epsilon qk_norm_epsilon",
        "MatMulNBits": "accuracy_level",  # a lower bound, which float32 meets
    },
)

# Only the default value is implemented. None means that the attribute must be absent.
DEFAULT_ONLY: dict[str, dict[str, Any]] = {
    "Constant": {"value_string": None, "value_strings": None},
    "TfIdfVectorizer": {"pool_strings": None},
    "com.microsoft.Attention": {"do_rotary": 0, "past_present_share_buffer": 0},
    "com.microsoft.GroupQueryAttention": {
        "k_quant_type": "NONE",
        "kv_cache_bit_width": 0,
        "qk_output": 0,
        "sliding_window_cache": 0,
        "v_quant_type": "NONE",
    },
    "com.microsoft.MatMulNBits": {"weight_prepacked": 0},
    "com.microsoft.QAttention": {"do_rotary": 0, "past_present_share_buffer": 0},
    "com.microsoft.RotaryEmbedding": {"is_packed_batching": 0, "scale": 1.0},
}


def check_attributes(operator: str, node: OnnxNode, schema_defaults: Attributes) -> None:
    """Raise ValueError if `node` has a non-default attribute that its handler does not implement.

    `schema_defaults` covers the attributes that a later release of ONNX adds to a schema.
    """
    accepted = IMPLEMENTED.get(operator, set()) | WITHOUT_EFFECT.get(operator, set())
    for name in (name for name in node.attributes if name not in accepted):
        default = DEFAULT_ONLY.get(operator, {}).get(name)
        if name in schema_defaults:
            default = decode_attribute(schema_defaults[name])
        if default is None or node[name] != default:
            remedy = "without it" if default is None else f"with its default, {default!r}"
            raise ValueError(
                f"the attribute {name!r:.60} = {node[name]!r:.60} is not supported. "
                f"Export the model {remedy}."
            )
