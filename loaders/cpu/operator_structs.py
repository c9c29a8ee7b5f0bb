"""The arguments of the engine's kernels. Each mirrors a struct in kernels/, with 8-byte fields.

The operator of the same name, in loaders/operators/, explains the fields.
"""

import ctypes
from ctypes import c_double, c_int64, c_void_p

ACTIVATIONS = (None, "silu", "gelu_tanh", "sigmoid", "tanh", "sigmoid_of_root")


class View(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("heads", c_int64),
        ("size", c_int64),
        ("token_stride", c_int64),
        ("head_stride", c_int64),
    )


class Norm(ctypes.Structure):
    _fields_ = (("weights", c_void_p), ("bias", c_void_p), ("epsilon", c_double))


class Batch(ctypes.Structure):
    _fields_ = (("tokens", c_void_p), ("size", c_int64))


class KvLayer(ctypes.Structure):
    _fields_ = (("heads", c_int64), ("offset", c_int64), ("window", c_int64))


class Normalize(ctypes.Structure):
    _fields_ = (
        ("threads", c_void_p),
        ("tokens", c_int64),
        ("x", View),
        ("out", View),
        ("residual", View),
        ("norm", Norm),
        ("scale", c_double),
        ("weight_stride", c_int64),
    )


class Pointwise(ctypes.Structure):
    _fields_ = (
        ("threads", c_void_p),
        ("tokens", c_int64),
        ("x", View),
        ("out", View),
        ("factor", View),
        ("residual", View),
        ("activation", c_int64),
        ("scale", c_double),
        ("input_scale", c_double),
    )


class Dot(ctypes.Structure):
    _fields_ = (
        ("threads", c_void_p),
        ("tokens", c_int64),
        ("size", c_int64),
        ("x", c_void_p),
        ("vector", c_void_p),
        ("out", c_void_p),
        ("vector_stride", c_int64),
    )


class ClipLength(ctypes.Structure):
    _fields_ = (
        ("threads", c_void_p),
        ("tokens", c_int64),
        ("x", View),
        ("factors", View),
        ("weights", c_void_p),
        ("limit", c_double),
        ("epsilon", c_double),
    )


class MixResiduals(ctypes.Structure):
    _fields_ = (
        ("threads", c_void_p),
        ("tokens", c_int64),
        ("states", View),
        ("out", View),
        ("queries", c_void_p),
        ("epsilon", c_double),
    )


class KeepRows(ctypes.Structure):
    _fields_ = (
        ("x", c_void_p),
        ("size", c_int64),
        ("ids", c_void_p),
        ("count", c_int64),
    )


class Route(ctypes.Structure):
    _fields_ = (
        ("threads", c_void_p),
        ("tokens", c_int64),
        ("experts", c_int64),
        ("logits", c_void_p),
        ("correction", c_void_p),
        ("chosen", c_int64),
        ("is_sigmoid", c_int64),
        ("normalizes", c_int64),
        ("scale", c_double),
        ("least_sum", c_double),
        ("groups", c_int64),
        ("groups_used", c_int64),
        ("merits", c_void_p),
        ("ids", c_void_p),
        ("weights", c_void_p),
    )


class SumExperts(ctypes.Structure):
    _fields_ = (
        ("threads", c_void_p),
        ("tokens", c_int64),
        ("chosen", c_int64),
        ("width", c_int64),
        ("terms", c_void_p),
        ("gates", c_void_p),
        ("residual", c_void_p),
        ("scale", c_double),
        ("out", c_void_p),
    )


class Conv(ctypes.Structure):
    _fields_ = (
        ("threads", c_void_p),
        ("batch", Batch),
        ("offset", c_int64),
        ("x", View),
        ("out", View),
        ("weights", c_void_p),
        ("taps", c_int64),
        ("activation", c_int64),
        ("scale", c_double),
        ("dynamic", View),
    )


class DeltaRule(ctypes.Structure):
    _fields_ = (
        ("threads", c_void_p),
        ("batch", Batch),
        ("offset", c_int64),
        ("queries", View),
        ("keys", View),
        ("values", View),
        ("beta", View),
        ("alpha", View),
        ("out", View),
        ("a", c_void_p),
        ("dt_bias", c_void_p),
        ("key_heads", c_void_p),
        ("epsilon", c_double),
    )


class Rotation(ctypes.Structure):
    _fields_ = (
        ("angles", c_void_p),
        ("pairs", c_int64),
        ("first", c_int64),
        ("is_interleaved", c_int64),
    )


class RopeStore(ctypes.Structure):
    _fields_ = (
        ("threads", c_void_p),
        ("batch", Batch),
        ("layer", KvLayer),
        ("queries", View),
        ("keys", View),
        ("values", View),
        ("query_norm", Norm),
        ("key_norm", Norm),
        ("value_norm", Norm),
        ("rotation", Rotation),
    )


class Attend(ctypes.Structure):
    _fields_ = (
        ("threads", c_void_p),
        ("batch", Batch),
        ("layer", KvLayer),
        ("queries", View),
        ("out", View),
        ("scale", c_double),
        ("score_cap", c_double),
        ("sinks", View),
        ("relative_queries", View),
        ("relative_keys", c_void_p),
        ("relative_extent", c_int64),
        ("block_mask", c_void_p),
        ("mask_bytes", c_int64),
        ("block_tokens", c_int64),
    )


class IndexLayer(ctypes.Structure):
    _fields_ = (
        ("size", c_int64),
        ("block_tokens", c_int64),
        ("kept_blocks", c_int64),
        ("offset", c_int64),
    )


class IndexStore(ctypes.Structure):
    _fields_ = (
        ("threads", c_void_p),
        ("batch", Batch),
        ("layer", IndexLayer),
        ("queries", View),
        ("keys", View),
        ("query_norm", Norm),
        ("key_norm", Norm),
        ("rotation", Rotation),
        ("block_rotation", Rotation),
    )


class ScoreBlocks(ctypes.Structure):
    _fields_ = (
        ("threads", c_void_p),
        ("batch", Batch),
        ("layer", IndexLayer),
        ("first", c_int64),
        ("tokens", c_int64),
        ("queries", View),
        ("scores", View),
    )


class ChooseBlocks(ctypes.Structure):
    _fields_ = (
        ("threads", c_void_p),
        ("batch", Batch),
        ("layer", IndexLayer),
        ("first", c_int64),
        ("tokens", c_int64),
        ("scores", View),
        ("mask", c_void_p),
        ("mask_bytes", c_int64),
    )
