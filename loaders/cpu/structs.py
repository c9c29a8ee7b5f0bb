"""The arguments of the CPU's kernels. Each mirrors a struct in kernels/, and has 8-byte fields."""

import ctypes
from ctypes import c_double, c_int64, c_void_p

GATES = (None, "silu", "gelu", "gelu_tanh", "swiglu_oai")


class Threads(ctypes.Structure):
    """`openmp` is the address of GOMP_parallel, or null for qpack's own thread pool."""

    _fields_ = (("run", c_void_p), ("count", c_int64), ("openmp", c_void_p))


class CpuMatrix(ctypes.Structure):
    """One of the matrices of a product. Each of its experts has `rows` rows."""

    _fields_ = (
        ("kernel", c_void_p),
        ("bytes", c_void_p),
        ("expert_bytes", c_int64),
        ("rows", c_int64),
        # If not null, a second scale for each expert, which multiplies its products.
        ("scales", c_void_p),
    )


class MatmulArguments(ctypes.Structure):
    """out = gate(norm(x) @ matrices.T + bias) * scale + residual, all in float32."""

    _fields_ = (
        ("threads", c_void_p),
        # Matrices that share the input. `rows` counts those of them all.
        ("matrices", c_void_p),
        ("matrix_count", c_int64),
        ("rows", c_int64),
        ("cols", c_int64),
        # In an MoE layer, an input has an output for each of its experts.
        ("x", c_void_p),
        ("inputs", c_int64),
        ("out", c_void_p),
        ("outputs", c_int64),
        # Each may be null. `norm` has the weights of an RMSNorm, and `bias` a row for each expert.
        ("norm", c_void_p),
        ("bias", c_void_p),
        ("residual", c_void_p),
        ("epsilon", c_double),
        ("scale", c_double),
        ("gate", c_int64),
        # Each output's expert. Those that the matrices do not hold give zeros.
        ("ids", c_void_p),
        ("first_expert", c_int64),
        ("experts", c_int64),
        # If not null, a number for each output that takes the place of `scale`.
        ("factors", c_void_p),
    )


class Lookup(ctypes.Structure):
    """out = the weights of a matrix's rows `ids`, of which there are `count`."""

    _fields_ = (
        ("threads", c_void_p),
        ("matrix", c_void_p),
        ("cols", c_int64),
        ("ids", c_void_p),
        ("count", c_int64),
        ("out", c_void_p),
    )


class Launch(ctypes.Structure):
    """The address of a kernel, and of its struct."""

    _fields_ = (("kernel", c_void_p), ("task", c_void_p))


class Replay(ctypes.Structure):
    _fields_ = (("launches", c_void_p), ("count", c_int64))
