"""Burn's built-in types, with their fields in the file's order.

A field is `name:Type@first-last`. Without a type it is a constant, and without releases it has always been there.
"""

_CONVOLUTION = "weight:Param bias:Param? stride{0} kernel_size{0} dilation{0} groups padding"
_TRANSPOSED = _CONVOLUTION + "{0} padding_out{0} channels:constant[2]@14-"
_TWO, _THREE = ":constant[2]", ":constant[3]"
_GATE = "GateController"
_PROJECTIONS = "query:Linear key:Linear value:Linear output:Linear dropout"
_FEED_FORWARD = "pwff:PositionWiseFeedForward norm_1:LayerNorm norm_2:LayerNorm"
_STACK = " ".join(f"{name}@14-" for name in ("d_model", "d_ff", "n_heads", "n_layers", "dropout", "norm_first"))

# Where a tree fits several, as one without its constants can, the first is taken.
MODULES = {
    "Linear": "weight:Param bias:Param?",
    "Embedding": "weight:Param",
    "Conv1d": _CONVOLUTION.format(""),
    "Conv2d": _CONVOLUTION.format(_TWO),
    "Conv3d": _CONVOLUTION.format(_THREE),
    "ConvTranspose1d": _TRANSPOSED.format(""),
    "ConvTranspose2d": _TRANSPOSED.format(_TWO),
    "ConvTranspose3d": _TRANSPOSED.format(_THREE),
    "DeformConv2d": _CONVOLUTION.format(_TWO).replace("groups", "weight_groups offset_groups"),
    "BatchNorm": "gamma:Param beta:Param running_mean:Param running_var:Param momentum epsilon",
    "RmsNorm": "gamma:Param epsilon",
    "LayerNorm": "gamma:Param beta:Param@-19 beta:Param?@20- epsilon",
    "GroupNorm": "num_groups@-13 num_channels@-13 gamma:Param? beta:Param? num_groups@14- num_channels@14- "
    "epsilon affine",
    "InstanceNorm": "group_norm:GroupNorm@-13 gamma:Param?@14- beta:Param?@14- num_channels@14- epsilon@14- affine@14-",
    "PRelu": "alpha:Param alpha_value@14-",
    "PositionWiseFeedForward": "linear_inner:Linear linear_outer:Linear dropout gelu@-20 activation@21-",
    "SwiGlu": "linear_inner:Linear linear_outer:Linear",
    "GateController": "input_transform:Linear hidden_transform:Linear",
    "Lstm": f"input_gate:{_GATE} forget_gate:{_GATE} output_gate:{_GATE} cell_gate:{_GATE} d_hidden batch_first@20- "
    "reverse@20- clip:unset@20- input_forget@20- gate_activation:Activation.Sigmoid@20- "
    "cell_activation:Activation.Tanh@20- hidden_activation:Activation.Tanh@20-",
    "Gru": f"update_gate:{_GATE} reset_gate:{_GATE} new_gate:{_GATE} d_hidden reset_after@17- "
    "gate_activation:Activation.Sigmoid@21- hidden_activation:Activation.Tanh@21- clip@21-",
    "Rnn": f"gate:{_GATE} d_hidden batch_first reverse clip hidden_activation:Activation.Tanh",
    "BiLstm": "forward:Lstm reverse:Lstm d_hidden batch_first@20-",
    "BiGru": "forward:Gru reverse:Gru d_hidden batch_first",
    "BiRnn": "forward:Rnn reverse:Rnn d_hidden batch_first",
    "MultiHeadAttention": f"{_PROJECTIONS} activation d_model@14- n_heads d_k min_float quiet_softmax",
    "CrossAttention": f"{_PROJECTIONS} n_heads n_heads_kv d_head scale min_float quiet_softmax",
    "TransformerEncoderLayer": f"mha:MultiHeadAttention {_FEED_FORWARD} dropout norm_first",
    "TransformerDecoderLayer": f"cross_attn:MultiHeadAttention self_attn:MultiHeadAttention {_FEED_FORWARD} "
    "norm_3:LayerNorm dropout norm_first",
    "TransformerEncoder": f"layers:TransformerEncoderLayer[] {_STACK} quiet_softmax@14-",
    "TransformerDecoder": f"layers:TransformerDecoderLayer[] {_STACK} quiet_softmax@14-",
    "PositionalEncoding": "sinusoids max_sequence_size@14- max_timescale@14-",
    "RotaryEncoding": "freq_complex max_sequence_length@14-17 theta@14- start_offset@18-",
    "LeakyRelu": "negative_slope@13-13 phantom@13-13",
}
WEIGHT_RANKS = {"Linear": 2, "Embedding": 2, "DeformConv2d": 4} | {
    f"{kind}{axes}d": axes + 2 for kind in ("Conv", "ConvTranspose") for axes in (1, 2, 3)
}
WRAPPERS = {"InstanceNorm": "group_norm"}
"""The field in which some releases keep all the others."""
FIRST_RELEASES = {
    **dict.fromkeys(("RmsNorm", "InstanceNorm", "PRelu", "SwiGlu", "RotaryEncoding"), 13),
    **dict.fromkeys(("Conv3d", "ConvTranspose3d", "BiLstm"), 14),
    "DeformConv2d": 15,
    "StepScheduler": 16,
    **dict.fromkeys(("Normalization", "Activation", "ComposedScheduler"), 19),
    **dict.fromkeys(("CrossAttention", "MuonState"), 20),
    **dict.fromkeys(("Rnn", "BiGru", "BiRnn", "AdanState"), 21),
}

MODULE_ENUMS = {
    "Normalization": "Batch:BatchNorm Group:GroupNorm Instance:InstanceNorm Layer:LayerNorm Rms:RmsNorm",
    "Activation": "Gelu PRelu:PRelu Relu LeakyRelu SwiGlu:SwiGlu Selu@21- Sigmoid Tanh HardSigmoid HardSwish@20- "
    "Softplus@20- Softsign@21- Elu@21- Celu@21- ThresholdedRelu@21- HardShrink@21- SoftShrink@21- Shrink@21-",
}

OPTIMIZER_STATES = {
    "AdamState": "momentum:AdaptiveMomentumState",
    "SgdState": "momentum:MomentumState?",
    "RmsPropState": "square_avg:SquareAvgState centered:CenteredState momentum:RmsPropMomentumState?",
    "AdaGradState": "lr_decay:LrDecayState",
    "MuonState": "momentum:MomentumState",
    "AdanState": "momentum:AdanMomentumState",
}
STRUCTS = {
    **MODULES,
    **OPTIMIZER_STATES,
    "AdaptiveMomentumState": "time:usize moment_1:Tensor moment_2:Tensor max_moment_2:Tensor?@21-",
    "MomentumState": "velocity:Tensor",
    "SquareAvgState": "square_avg:Tensor",
    "CenteredState": "grad_avg:Tensor? avg:Tensor",
    "RmsPropMomentumState": "buf:Tensor",
    "LrDecayState": "time:usize sum:Tensor",
    "AdanMomentumState": "time:usize exp_avg:Tensor exp_avg_sq:Tensor exp_avg_diff:Tensor neg_pre_grad:Tensor",
    "ComposedScheduler": "schedulers:ComposedMember[]",
}
ENUMS = {
    **MODULE_ENUMS,
    "ComposedMember": "Linear:LinearScheduler Cosine:CosineScheduler Exponential:ExponentialScheduler "
    "Noam:NoamScheduler",
}

# These have no field names: one member is the value itself, and several are a tuple.
SCHEDULERS = {
    "ConstantScheduler": "nothing:unit",
    "NoamScheduler": "step:usize",
    "LinearScheduler": "previous_lr:f64@-14 increment:f64@-14 remaining_iters:usize",
    "ExponentialScheduler": "previous_lr:f64 gamma:f64@-14",
    "CosineScheduler": "previous_lr:f64@-14 min_lr:f64@-14 max_lr:f64@-14 num_iters:usize@-14 current_iter:usize",
    "StepScheduler": "iter_idx:i32",
}
