"""The PTX interpreter, on small kernels that NVRTC compiles."""

import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from testing.ptx import Fault, Kernel, Memory, Traffic, nvrtc

PRELUDE = """
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef unsigned long long u64;
typedef signed char s8; typedef short s16; typedef int s32; typedef long long s64;
typedef float f32;
#define KERNEL extern "C" __global__ void
#define TID threadIdx.x
"""
COUNT = 256


def build(source, arch=80):
    return Kernel(nvrtc.compile_ptx(PRELUDE + source, arch), "test")


def upload(memory, array):
    address = memory.allocate(array.nbytes)
    memory.write(address, array.reshape(-1).view(np.uint8))
    return np.uint64(address)


def run(source, *args, grid=(1, 1, 1), block=(32, 1, 1), arch=80, **options):
    """Launch `test`. Plain arrays are passed as pointers, and so are changed in place."""
    memory, passed = Memory(), []
    for argument in args:
        if isinstance(argument, np.ndarray) and not argument.dtype.names:
            memory.map(argument.ctypes.data, argument.nbytes)
            argument = np.uint64(argument.ctypes.data)
        passed.append(argument)
    build(source, arch).launch(memory, grid, block, passed, **options)


def c_type(dtype):
    return f"{np.dtype(dtype).kind.replace('i', 's')}{8 * np.dtype(dtype).itemsize}"


def evaluate(statement, dtype, *inputs):
    """Run a statement that sets `d` from `a`, `b`, `c` and `e`, once for each element."""
    named = list(zip("abce", (c_type(array.dtype) for array in inputs), strict=False))
    parameters = "".join(f", const {kind}* all_{name}" for name, kind in named)
    loads = "".join(f"{kind} {name} = all_{name}[TID];" for name, kind in named)
    source = f"""KERNEL test({c_type(dtype)}* out{parameters}) {{
        {loads} {c_type(dtype)} d; {statement}; out[TID] = d; }}"""
    result = np.zeros(len(inputs[0]), dtype)
    run(source, result, *inputs, block=(len(result), 1, 1))
    return result


def instruction(text, dtype, *inputs):
    """Run one instruction of the form `text d, a, b, ...`."""

    def constraint(dtype):
        return "f" if c_type(dtype) == "f32" else {2: "h", 4: "r", 8: "l"}[np.dtype(dtype).itemsize]

    operands = ", ".join(f"%{index}" for index in range(len(inputs) + 1))
    sources = ", ".join(
        f'"{constraint(array.dtype)}"({name})' for name, array in zip("abce", inputs, strict=False)
    )
    statement = f'asm("{text} {operands};" : "={constraint(dtype)}"(d) : {sources})'
    return evaluate(statement, dtype, *inputs)


def integers(dtype, seed):
    """Values of every magnitude, with the extremes among them."""
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, COUNT, dtype, endpoint=True)
    values[::2] >>= rng.integers(0, limits.bits, COUNT // 2, dtype)
    values[:16] = rng.choice(np.array([limits.min, limits.max, 0, 1], dtype), 16)
    return values


def floats(seed):
    return np.random.default_rng(seed).standard_normal(COUNT, np.float32)


def exactly(function, dtype, *inputs):
    """Apply a function to Python's integers, and wrap the results."""
    size = np.dtype(dtype).itemsize
    rows = zip(*(array.tolist() for array in inputs), strict=True)
    return np.array([function(*row) % 256**size for row in rows], f"u{size}").view(dtype)


def to_bf16(values):
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def from_bf16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected)


def truncated_quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


class TestCompiler:
    def test_reports_registers_and_spills(self):
        compiled = nvrtc.compile_cuda(PRELUDE + "KERNEL test(int* p) { *p = 1; }", 70)
        assert compiled.cubin.startswith(b"\x7fELF")
        assert ".target sm_70" in compiled.ptx
        assert "registers" in compiled.log and "spill stores" in compiled.log

    def test_an_error_carries_the_log(self):
        with pytest.raises(nvrtc.CompileError, match="no_such_name"):
            nvrtc.compile_ptx(PRELUDE + "KERNEL test() { no_such_name(); }", 80)

    def test_threads_share_one_cache_entry(self, tmp_path, monkeypatch):
        monkeypatch.setattr(nvrtc, "CACHE_DIRECTORY", tmp_path)
        source = PRELUDE + "KERNEL test() {}"
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(nvrtc.compile_cuda, [source] * 4, [80] * 4))
        monkeypatch.setattr(nvrtc, "_compile", None)
        assert nvrtc.compile_cuda(source, 80) in results
        assert len(list(tmp_path.iterdir())) == 1


class TestIntegers:
    @pytest.mark.parametrize("dtype", ["i2", "u2", "i4", "u4", "i8", "u8"])
    def test_arithmetic(self, dtype):
        a, b, c = (integers(dtype, seed) for seed in range(3))
        b[b == 0] = 3
        bits = 8 * a.itemsize
        for name, function in {
            "add": operator.add,
            "sub": operator.sub,
            "min": min,
            "max": max,
            "mul.lo": operator.mul,
            "mul.hi": lambda a, b: a * b >> bits,
            "div": truncated_quotient,
            "rem": lambda a, b: a - b * truncated_quotient(a, b),
        }.items():
            actual = instruction(f"{name}.{c_type(dtype)}", dtype, a, b)
            assert_same(actual, exactly(function, dtype, a, b))
        actual = instruction(f"mad.lo.{c_type(dtype)}", dtype, a, b, c)
        assert_same(actual, exactly(lambda a, b, c: a * b + c, dtype, a, b, c))

    @pytest.mark.parametrize(("narrow", "wide"), [("i2", "i4"), ("i4", "i8"), ("u4", "u8")])
    def test_wide_products(self, narrow, wide):
        a, b, c = integers(narrow, 0), integers(narrow, 1), integers(wide, 2)
        actual = instruction(f"mad.wide.{c_type(narrow)}", wide, a, b, c)
        assert_same(actual, exactly(lambda a, b, c: a * b + c, wide, a, b, c))

    def test_unary_operations(self):
        a = integers("i4", 0)
        for name, function in {
            "neg.s32": operator.neg,
            "abs.s32": abs,
            "not.b32": operator.invert,
            "popc.b32": lambda a: (a % 2**32).bit_count(),
            "clz.b32": lambda a: 32 - (a % 2**32).bit_length(),
        }.items():
            assert_same(instruction(name, "i4", a), exactly(function, "i4", a))

    @pytest.mark.parametrize("dtype", ["i2", "u2", "i4", "u4", "i8", "u8"])
    def test_shifts_clamp_their_amount(self, dtype):
        a, amount = integers(dtype, 0), np.arange(COUNT, dtype="u4") % 70
        amount[-2:] = 65536, 2**31
        left = instruction(f"shl.b{8 * a.itemsize}", dtype, a, amount)
        assert_same(left, exactly(lambda a, n: a << min(n, 64), dtype, a, amount))
        right = instruction(f"shr.{c_type(dtype)}", dtype, a, amount)
        assert_same(right, exactly(operator.rshift, dtype, a, amount))

    def test_funnel_shifts(self):
        inputs = integers("u4", 0), integers("u4", 1), np.arange(COUNT, dtype="u4") % 40
        for name, function in {
            "r.wrap": lambda a, b, n: (b << 32 | a) >> n % 32,
            "r.clamp": lambda a, b, n: (b << 32 | a) >> min(n, 32),
            "l.wrap": lambda a, b, n: (b << 32 | a) << n % 32 >> 32,
            "l.clamp": lambda a, b, n: (b << 32 | a) << min(n, 32) >> 32,
        }.items():
            actual = instruction(f"shf.{name}.b32", "u4", *inputs)
            assert_same(actual, exactly(function, "u4", *inputs))

    def test_bit_fields(self):
        def extract(a, position, length):
            return a >> position & 2**length - 1

        def extract_signed(a, position, length):
            value = extract(a, position, length)
            return value - 2**length if 2 * value >= 2**length else value

        def insert(a, b, position, length):
            return b ^ (extract(b, position, length) ^ extract(a, 0, length)) << position

        a, b, signed = integers("u4", 0), integers("u4", 1), integers("i4", 2)
        field = integers("u4", 3) % 37, integers("u4", 4) % 37
        assert_same(instruction("bfe.u32", "u4", a, *field), exactly(extract, "u4", a, *field))
        expected = exactly(extract_signed, "i4", signed, *field)
        assert_same(instruction("bfe.s32", "i4", signed, *field), expected)
        assert_same(instruction("bfi.b32", "u4", a, b, *field), exactly(insert, "u4", a, b, *field))

    @pytest.mark.parametrize("selector", [None, 0x7440, 0x1632, 0xB9C0])
    def test_byte_permutation(self, selector):
        def permute(a, b, selector):
            source = list((b << 32 | a).to_bytes(8, "little"))
            source += [255 * (byte > 127) for byte in source]
            return sum(source[selector >> 4 * index & 15] << 8 * index for index in range(4))

        a, b = integers("u4", 0), integers("u4", 1)
        c = integers("u4", 2) if selector is None else np.full(COUNT, selector, "u4")
        assert_same(instruction("prmt.b32", "u4", a, b, c), exactly(permute, "u4", a, b, c))

    def test_every_lop3_table(self):
        # These three inputs spell out the rows of a truth table.
        lines = "".join(
            f'asm("lop3.b32 %0, 0xF0F0F0F0, 0xCCCCCCCC, 0xAAAAAAAA, {table};" : "=r"(d[{table}]));'
            for table in range(256)
        )
        result = np.zeros(256, "u4")
        run(f"KERNEL test(u32* d) {{ {lines} }}", result)
        assert_same(result, np.arange(256) * 0x01010101)

    def test_dot_product_of_bytes(self):
        a, b, c = integers("u4", 0), integers("i4", 1), integers("i4", 2)
        products = a.view("u1").astype(int) * b.view("i1")
        expected = (products.reshape(-1, 4).sum(axis=1) + c).astype("i4")
        assert_same(instruction("dp4a.u32.s32", "i4", a, b, c), expected)

    @pytest.mark.parametrize("source", ["i1", "u1", "i2", "u2", "i4", "u4", "i8"])
    @pytest.mark.parametrize("target", ["i1", "u2", "i4", "u8", "f4"])
    def test_casts(self, source, target):
        a = integers(source, 0)
        assert_same(evaluate("d = a", target, a), a.astype(target))

    def test_conversions_within_wider_registers(self):
        a = integers("u4", 0)
        assert_same(instruction("cvt.s32.s8", "i4", a), a.astype("i1"))
        assert_same(instruction("cvt.s8.u32", "i4", a), a.astype("i1"))
        assert_same(instruction("cvt.u8.u32", "i4", a), a.astype("u1"))


class TestFloats:
    def test_arithmetic(self):
        a, b = floats(0), floats(1)
        for name, function in {
            "add.rn": np.add,
            "sub.ftz": np.subtract,
            "mul.ftz": np.multiply,
            "div.rn": np.divide,
            "min": np.minimum,
            "max.ftz": np.maximum,
        }.items():
            assert_same(instruction(f"{name}.f32", "f4", a, b), function(a, b))

    def test_fma_does_not_round_its_product(self):
        a, b = floats(0), floats(1)
        rounding_error = a.astype("f8") * b - a * b
        assert rounding_error.any()
        assert_same(instruction("fma.rn.f32", "f4", a, b, -(a * b)), rounding_error)

    def test_only_ftz_flushes_subnormals(self):
        a, b = np.float32([1e-40, 1e-20, -1e-20]), np.float32([1e20, 1e-20, 1e-20])
        assert_same(instruction("mul.f32", "f4", a, b), a * b)
        assert_same(instruction("mul.ftz.f32", "f4", a, b).view("u4"), [0, 0, 2**31])

    def test_ftz_flushes_a_register_that_is_only_sometimes_a_result(self):
        a = np.float32([1e-40, 1e-40])
        statement = """asm("{ .reg .pred p; .reg .f32 t; setp.eq.u32 p, %2, 0; mov.f32 t, %1;"
            "@p add.ftz.f32 t, t, t; mul.ftz.f32 %0, t, 0f7E000000; }"
            : "=f"(d) : "f"(a), "r"(TID))"""
        assert_same(evaluate(statement, "f4", a), [0, 0])

    def test_comparisons(self):
        values = np.float32([-1, 0, 1, np.nan])
        a, b = values.repeat(4), np.tile(values, 4)
        unordered = np.isnan(a + b)
        expected = {"nan": unordered, "num": ~unordered}
        for name in ("eq", "ne", "lt", "le", "gt", "ge"):
            outcome = getattr(operator, name)(a, b)
            expected |= {name: outcome & ~unordered, f"{name}u": outcome | unordered}
        for name, outcome in expected.items():
            assert_same(instruction(f"set.{name}.s32.f32", "i4", a, b), -outcome.astype(int))

    def test_combined_predicates(self):
        a, b = floats(0), floats(1)
        statement = """asm("{ .reg .pred p, q, r; setp.gt.f32 r, %1, 0f00000000;"
            "setp.lt.and.f32 p|q, %1, %2, !r; selp.s32 %0, 1, 0, p; @q mov.s32 %0, 2; }"
            : "=r"(d) : "f"(a), "f"(b))"""
        assert_same(evaluate(statement, "i4", a, b), np.where(a < b, 1, 2) * (a <= 0))

    def test_conversion_to_integers_saturates(self):
        a = np.float32([1.5, 2.5, -1.5, 1e20, -1e20, np.nan])
        assert_same(instruction("cvt.rzi.s32.f32", "i4", a), [1, 2, -1, 2**31 - 1, -(2**31), 0])
        assert_same(instruction("cvt.rni.u32.f32", "u4", a), [2, 2, 0, 2**32 - 1, 0, 0])

    @pytest.mark.parametrize("half", ["f16", "bf16"])
    def test_rounding_to_halves(self, half):
        def rounded(values):
            with np.errstate(over="ignore"):
                return to_bf16(values) if half == "bf16" else values.astype("f2").view("u2")

        a, b = floats(0) * np.logspace(-9, 6, COUNT, dtype="f4"), floats(1)
        a[:6] = 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1e-39, 3.4e38, -np.inf
        assert_same(instruction(f"cvt.rn.{half}.f32", "u2", a), rounded(a))
        pairs = instruction(f"cvt.rn.{half}x2.f32", "u4", a, b)
        assert_same(pairs, rounded(a).astype("u4") << 16 | rounded(b))

    def test_every_f16_widens_and_comes_back(self):
        source = """KERNEL test(float* wide, u16* back) { const u16 i = blockIdx.x * 256 + TID;
            asm("cvt.f32.f16 %0, %1;" : "=f"(wide[i]) : "h"(i));
            asm("cvt.rn.f16.f32 %0, %1;" : "=h"(back[i]) : "f"(wide[i])); }"""
        wide, back = np.zeros(1 << 16, "f4"), np.zeros(1 << 16, "f2")
        run(source, wide, back, grid=(256, 1, 1), block=(256, 1, 1))
        assert_same(back, np.arange(1 << 16, dtype="u2").view("f2"))
        assert_same(wide, back)

    def test_unpacking_in_scoped_registers(self):
        halves = (floats(0) * np.logspace(-7, 3, COUNT)).astype("f2")
        statement = """float low, high;
            asm("{.reg .f16 a,b; mov.b32 {a,b},%1; cvt.f32.f16 %0,a;}" : "=f"(low) : "r"(a));
            asm("{.reg .f16 a,b; mov.b32 {b,a},%1; cvt.f32.f16 %0,a;}" : "=f"(high) : "r"(a));
            d = low - high"""
        expected = halves[::2].astype("f4") - halves[1::2]
        assert_same(evaluate(statement, "f4", halves.view("u4")), expected)

    def test_packing(self):
        a, b = integers("u2", 0), integers("u2", 1)
        statement = 'asm("mov.b32 %0, {%1, %2};" : "=r"(d) : "h"(a), "h"(b))'
        assert_same(evaluate(statement, "u4", a, b), b.astype("u4") << 16 | a)

    def test_pairs_of_f16(self):
        a, b, c = (floats(seed).astype("f2") for seed in range(3))
        pairs = [each.view("u4") for each in (a, b, c)]
        for name, expected in {"add": a + b, "sub": a - b, "mul": a * b}.items():
            assert_same(instruction(f"{name}.rn.f16x2", "u4", *pairs[:2]).view("f2"), expected)
        fused = (a.astype("f8") * b + c).astype("f2")
        assert_same(instruction("fma.rn.f16x2", "u4", *pairs).view("f2"), fused)

    def test_bf16_fma_rounds_once(self):
        # 17 * 17 = 289 is a tie between 288 and 290, which only the tiny addend breaks.
        a, c = to_bf16(np.float32([17, 17])), to_bf16(np.float32([2**-30, 0]))
        result = instruction("fma.rn.bf16x2", "u4", a.view("u4"), a.view("u4"), c.view("u4"))
        assert_same(from_bf16(result.view("u2")), [290, 288])


def fragment_positions(lane_strides, value_strides):
    """[lane, value] to a position in a column-major tile, from the strides of a CuTe layout."""
    lane = np.arange(32)[:, None]
    value = np.arange(2 ** len(value_strides))
    positions = lane % 4 * lane_strides[0] + lane // 4 * lane_strides[1]
    return positions + sum((value >> bit & 1) * step for bit, step in enumerate(value_strides))


def multiply_tiles(a, b, c, half="f16", **options):
    """a [warps, 16, k] times b [warps, k, 8] plus c, with CuTe's layouts for SM80_16x8xK."""
    warps, _, k = a.shape
    a_positions = fragment_positions((32, 1), (16, 8, 128) if k == 16 else (16, 8))
    b_positions = fragment_positions((16, 1), (8, 64) if k == 16 else (8,))
    c_positions = fragment_positions((32, 1), (16, 8))
    a_and_b = "{%4, %5, %6, %7}, {%8, %9}" if k == 16 else "{%4, %5}, {%8}"
    source = f"""KERNEL test(const u32* a, const u32* b, float* c) {{
        a += TID * {k // 4}; b += TID * {k // 8}; c += TID * 4;
        asm("mma.sync.aligned.m16n8k{k}.row.col.f32.{half}.{half}.f32 "
            "{{%0, %1, %2, %3}}, {a_and_b}, {{%0, %1, %2, %3}};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2 % {k // 4}]), "r"(a[3 % {k // 4}]),
              "r"(b[0]), "r"(b[1 % {k // 8}])); }}"""
    fragments = [
        tiles.reshape(warps, -1).take(positions, axis=1)
        for tiles, positions in ((a.mT, a_positions), (b, b_positions), (c.mT, c_positions))
    ]
    run(source, *fragments, block=(32 * warps, 1, 1), **options)
    result = np.empty((warps, 128), np.float32)
    result[:, c_positions] = fragments[2]
    return result.reshape(warps, 8, 16).mT


class TestTensorCores:
    @pytest.mark.parametrize(("half", "k"), [("f16", 16), ("f16", 8), ("bf16", 16)])
    @pytest.mark.parametrize("bits", [None, 23])
    def test_matches_a_matrix_product(self, half, k, bits):
        rng = np.random.default_rng(0)
        shapes = (3, 16, k), (3, k, 8), (3, 16, 8)
        a, b, c = (rng.integers(-100, 100, shape).astype("f4") for shape in shapes)
        encode = to_bf16 if half == "bf16" else np.float16
        actual = multiply_tiles(encode(a), encode(b), c, half, truncate_mma_bits=bits)
        assert_same(actual, a @ b + c)

    def test_subnormals_are_exact_unless_truncated(self):
        a = np.full((1, 16, 16), 2**-24, "f2")
        b, c = np.full((1, 16, 8), -(1 + 2**-10), "f2"), np.zeros((1, 16, 8), "f4")
        exact = -16 * 2**-24 * (1 + 2**-10)
        assert_same(multiply_tiles(a, b, c), exact)
        # The products align to 2**-14, so their last bit is the 20th of the fraction.
        assert_same(multiply_tiles(a, b, c, truncate_mma_bits=20), exact)
        assert_same(multiply_tiles(a, b, c, truncate_mma_bits=19), -16 * 2**-24)

    def test_a_large_accumulator_truncates_small_products(self):
        a, b = np.ones((1, 16, 16), "f2"), np.full((1, 16, 8), 0.5, "f2")
        c = np.full((1, 16, 8), 2**23, "f4")
        assert_same(multiply_tiles(a, b, c), 2**23 + 8)
        assert_same(multiply_tiles(a, b, c, truncate_mma_bits=23), 2**23)


class TestThreads:
    def test_three_dimensions_over_several_batches(self):
        source = """KERNEL test(u32* out) {
            u32 block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
            u32 thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + TID, lane;
            asm("mov.u32 %0, %%laneid;" : "=r"(lane));
            out[block * blockDim.x * blockDim.y * blockDim.z + thread] += block * 32 + lane; }"""
        result = np.zeros((7 * 6 * 5, 5 * 3 * 3), "u4")
        run(source, result, grid=(7, 6, 5), block=(5, 3, 3))
        assert_same(result, np.arange(210)[:, None] * 32 + np.arange(45) % 32)

    def test_divergent_loops(self):
        def collatz_steps(n):
            return 0 if n == 1 else 1 + collatz_steps(3 * n + 1 if n % 2 else n // 2)

        a = np.arange(1, 101, dtype="u4")
        statement = "for (d = 0; a != 1; d++) a = a % 2 ? 3 * a + 1 : a / 2"
        assert_same(evaluate(statement, "u4", a), exactly(collatz_steps, "u4", a))

    def test_shuffles(self):
        a, thread = integers("i4", 0), np.arange(COUNT)
        for call, source in {
            "xor_sync(~0u, a, 5)": thread ^ 5,
            "down_sync(~0u, a, 3)": np.where(thread % 32 < 29, thread + 3, thread),
            "down_sync(~0u, a, 3, 8)": np.where(thread % 8 < 5, thread + 3, thread),
            "up_sync(~0u, a, 2, 16)": np.where(thread % 16 >= 2, thread - 2, thread),
            "sync(~0u, a, 7)": thread // 32 * 32 + 7,
            "sync(~0u, a, TID + 1, 4)": thread // 4 * 4 + (thread + 1) % 4,
        }.items():
            assert_same(evaluate(f"d = __shfl_{call}", "i4", a), a[source])

    @pytest.mark.parametrize("arch", [70, 90])
    def test_warps_stage_unequal_shares_then_meet(self, arch):
        source = """KERNEL test(const int* in, int* out, int rows) {
            __shared__ int stage[4][32], sums[4][32];
            int warp = TID / 32, lane = TID % 32, sum = 0;
            if (warp == 4) return;
            for (int row = warp; row < rows + blockIdx.x; row += 4) {
                stage[warp][lane] = in[row * 32 + lane];
                __syncwarp();
                sum += stage[warp][31 - lane];
                __syncwarp();
            }
            sums[warp][lane] = sum;
            __syncthreads();
            if (TID >= 20) return;
            for (int other = 1; other < 4; other++) sum += sums[other][lane];
            out[blockIdx.x * 20 + lane] = sum; }"""
        rows, result = integers("i2", 0).astype("i4").reshape(8, 32), np.zeros((7, 20), "i4")
        run(source, rows, result, np.int32(2), grid=(7, 1, 1), block=(160, 1, 1), arch=arch)
        assert_same(result, rows.cumsum(axis=0)[1:, ::-1][:, :20])

    @pytest.mark.parametrize("backward", [False, True])
    def test_blocks_and_warps_run_in_either_order(self, backward):
        source = """KERNEL test(int* counter, int* tickets) {
            if (TID % 32 == 0) tickets[2 * blockIdx.x + TID / 32] = atomicAdd(counter, 1); }"""
        arrays = np.zeros(1, "i4"), np.zeros(6, "i4")
        run(source, *arrays, grid=(3, 1, 1), block=(64, 1, 1), backward=backward)
        assert_same(arrays[1], np.arange(6)[:: -1 if backward else 1])

    def test_atomics(self):
        source = """KERNEL test(const u64* in, u64* largest, int* counter, int* tickets) {
            int i = blockIdx.x * 64 + TID;
            atomicMax(largest + i % 2, in[i]);
            tickets[i] = atomicAdd(counter, -1);
            asm volatile("red.global.add.s32 [%0], 2;" :: "l"(counter + 1)); }"""
        values, largest = integers("u8", 0) - np.uint64(2), np.zeros(2, "u8")
        counters, tickets = np.zeros(2, "i4"), np.zeros(COUNT, "i4")
        run(source, values, largest, counters, tickets, grid=(4, 1, 1), block=(64, 1, 1))
        assert_same(largest, values.reshape(-1, 2).max(axis=0))
        assert_same(counters, [-COUNT, 2 * COUNT])
        assert_same(np.sort(-tickets), np.arange(COUNT))

    def test_an_undefined_value_may_be_computed_with_and_dropped(self):
        statement = """asm("{ .reg .b32 never, t; .reg .pred p; mov.b32 t, never; add.s32 t, t, 1;"
            "setp.eq.u32 p, %1, %1; selp.b32 %0, %1, t, p; }" : "=r"(d) : "r"(a))"""
        assert_same(evaluate(statement, "u4", integers("u4", 0)), integers("u4", 0))


class TestMemory:
    def test_vector_loads_with_hints_and_a_guard(self):
        source = """KERNEL test(const uint4* in, uint4* out) {
            uint4 v = {7, 7, 7, 7};
            asm("{ .reg .pred p; setp.lt.u32 p, %5, 20;"
                "@p ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%3, %2, %1, %0}, [%4]; }"
                : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w) : "l"(in + TID), "r"(TID));
            out[TID] = v; }"""
        values, result = np.arange(80, dtype="u4").reshape(20, 4), np.zeros((32, 4), "u4")
        run(source, values, result)
        assert_same(result, np.vstack([values[:, ::-1], np.full((12, 4), 7)]))

    @pytest.mark.parametrize("qualifier", ["", "const __grid_constant__"])
    def test_struct_arguments_that_point_to_many_regions(self, qualifier):
        source = f"""struct Part {{ const int* data; short scale; }};
            struct Parts {{ Part parts[32]; }};
            KERNEL test({qualifier} Parts all, int* out, float bias) {{
                out[TID] = *all.parts[TID].data * all.parts[TID].scale + bias; }}"""
        part = np.dtype([("data", "u8"), ("scale", "i2")], align=True)
        memory, parts = Memory(), np.zeros(1, [("parts", part, 32)])
        parts["parts"][0] = [(upload(memory, np.int32([index])), -index) for index in range(32)]
        out = np.uint64(memory.allocate(128))
        for struct in (parts, parts[0]):
            build(source).launch(memory, (1, 1, 1), (32, 1, 1), [struct, out, np.float32(5)])
            assert_same(memory.read(out, 128).view("i4"), 5 - np.arange(32) ** 2)

    def test_generic_pointers_reach_every_space(self):
        source = """__constant__ int table[4] = {-5, 6};
            KERNEL test(int* out) {
                __shared__ int common[32];
                int own[32];
                for (int i = 0; i < 32; i++) own[i] = 100 * TID + i;
                common[TID] = -TID;
                const int* choices[] = {out + TID, common + TID, own + TID, table + TID / 4 % 4};
                out[TID] = *choices[TID % 4]; }"""
        result, thread = np.full(32, 9, "i4"), np.arange(32)
        run(source, result)
        choices = [9, -thread, 101 * thread, np.array([-5, 6, 0, 0])[thread // 4 % 4]]
        assert_same(result, np.choose(thread % 4, choices))

    def test_a_sparse_allocation_beyond_32_bits(self):
        memory = Memory()
        address = memory.allocate(6 << 30)
        kernel = build("KERNEL test(u8* out) { out[(u64)TID << 30] = TID; }")
        kernel.launch(memory, (1, 1, 1), (6, 1, 1), [np.uint64(address)])
        assert address % 256 == 0
        assert memory.read(address + (5 << 30), 1) == [5]

    def test_the_host_is_checked_too(self):
        memory = Memory()
        address = memory.allocate(10)
        memory.write(address, np.ones(9, "u1"))
        with pytest.raises(Fault, match="unwritten"):
            memory.read(address, 10)
        with pytest.raises(Fault, match="out-of-bounds"):
            memory.write(address + 1, np.ones(10, "u1"))
        memory.release(address)
        with pytest.raises(Fault, match="out-of-bounds"):
            memory.read(address, 1)
        with pytest.raises(Fault, match="no region"):
            memory.release(address)

    def test_a_mapping_replaces_those_that_it_overlaps(self):
        memory, host = Memory(), np.arange(30, dtype="u1")
        start = host.ctypes.data
        for offset in (0, 10, 20):
            memory.map(start + offset, 10)
        memory.map(start + 5, 15, written=False)
        assert_same(memory.read(start + 20, 10), host[20:])
        with pytest.raises(Fault, match="out-of-bounds"):
            memory.read(start, 1)
        with pytest.raises(Fault, match="unwritten"):
            memory.read(start + 5, 1)


MMA = """float c = 0; asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
    "{%0, %0, %0, %0}, {%1, %1}, {%1}, {%0, %0, %0, %0};" : "+f"(c) : "r"(TID));"""

# Each runs on 64 threads. `in` and `out` have 64 ints, as do the shared `s` and `t`.
PLANTED_BUGS = [
    ("out-of-bounds global", "out[TID] = in[TID + 1];"),
    ("out-of-bounds global", "out[(int)TID - 1] = 0;"),
    ("out-of-bounds shared", "t[TID] = 0; s[TID + 1] = 0;"),
    ("out-of-bounds local", "int own[8]; own[in[TID]] = 1; out[TID] = own[in[0]];"),
    ("misaligned", "out[TID] = *(const int*)((const char*)in + in[2]);"),
    ("misaligned", "*(volatile int*)((char*)s + in[2]) = 0;"),
    ("unwritten global", "out[TID] += 1;"),
    ("unwritten shared", "if (TID) s[TID] = 1; __syncthreads(); out[TID] = s[0];"),
    ("race: write", "s[TID / 2] = TID;"),
    ("race: read", "s[TID] = 1; out[TID] = s[TID ^ 1];"),
    ("unwritten shared", "s[TID] = 1; __syncwarp(); out[TID] = s[TID ^ 32];"),
    ("race: read", "if (TID < 32) s[TID] = 1; __syncwarp(); out[TID] = s[TID % 32];"),
    (
        "race: write",
        "s[TID] = 0; __syncthreads(); out[TID] = s[TID ^ 32]; if (TID > 31) s[TID] = 1;",
    ),
    ("race: read", "s[TID] = 1; if (TID < 32) __syncwarp(); out[TID] = s[TID ^ 1];"),
    ("race: write", "s[TID] = 1; __syncwarp(); out[TID] = s[TID ^ 1]; s[TID] = 2;"),
    ("race: read", "s[TID] = 1; __syncthreads(); out[TID] = s[0]; __syncwarp(); s[TID] = 2;"),
    ("race: read", "((volatile u8*)s)[TID] = 1; if (!TID) out[0] = s[0];"),
    ("divergent barrier", "if (TID < 40) __syncthreads(); s[TID] = 1; __syncthreads();"),
    ("divergent barrier", "if (TID < 40) __syncwarp(); s[TID] = 1; __syncthreads();"),
    ("divergent warp", "if (TID % 2) out[TID] = __shfl_xor_sync(~0u, TID, 1);"),
    ("divergent warp", f"if (TID == 5) return; {MMA}"),
    ("never-written", 'asm("{ .reg .b32 never; add.s32 %0, never, 1; }" : "=r"(out[TID]));'),
    ("never-written", 'int v; asm("{ .reg .b32 x; mov.b32 %0, x; }" : "=r"(v)); if (v) s[0] = 1;'),
    ("runaway loop", "for (u32 i = 0; i != in[1]; i += 2) s[TID] = i;"),
    ("trapped", "if (in[TID] == 63) __trap();"),
]


class TestFaults:
    @pytest.mark.parametrize(("message", "body"), PLANTED_BUGS)
    def test_planted_bug(self, message, body):
        kernel = build(f"""KERNEL test(const int* in, int* out) {{
            volatile __shared__ int s[64], t[64]; {body} }}""")
        memory = Memory()
        args = [upload(memory, np.arange(64, dtype="i4")), np.uint64(memory.allocate(256))]
        with pytest.raises(Fault, match=message):
            kernel.launch(memory, (1, 1, 1), (64, 1, 1), args, max_instructions=2000)

    @pytest.mark.parametrize(
        "args",
        [
            [np.int32(1)],
            [1, np.float32(1)],
            [np.int32(1), 1.0],
            [np.int64(1), np.float32(1)],
            [np.float32(1), np.float32(1)],
            [np.int32(1), np.int32(1)],
        ],
    )
    def test_wrong_arguments(self, args):
        with pytest.raises(Fault, match="argument"):
            run("KERNEL test(int a, float b) {}", *args)

    @pytest.mark.parametrize(
        ("grid", "block"),
        [
            ((0, 1, 1), (32, 1, 1)),
            ((1, 65536, 1), (32, 1, 1)),
            ((1, 1), (32, 1, 1)),
            ((1, 1, 1), (1, 1, 65)),
            ((1, 1, 1), (32, 5, 1)),
        ],
    )
    def test_wrong_shapes(self, grid, block):
        with pytest.raises(Fault, match=r"the (grid|block)"):
            run("KERNEL __launch_bounds__(128) test() {}", grid=grid, block=block)

    @pytest.mark.parametrize(
        "text",
        ["brev.b32 %0, %0;", "add.sat.s32 %0, %0, 1;", "mov.u32 %0, %%clock;", "bar.warp.sync 3;"],
    )
    def test_unknown_ptx_is_refused_before_any_launch(self, text):
        with pytest.raises(NotImplementedError):
            build(f'KERNEL test(int* p) {{ asm volatile("{text}" : "+r"(*p)); }}')


def measure(body):
    """The traffic of two blocks of two warps, and the address of their 4096 bytes of input."""
    kernel = build(f"""KERNEL test(const int* in, int* out, int rounds) {{
        __shared__ __align__(16) int s[2048]; {body} }}""")
    memory, traffic = Memory(), Traffic()
    address = upload(memory, np.zeros(1024, "i4"))
    args = [address, np.uint64(memory.allocate(256)), np.int32(3)]
    kernel.launch(memory, (2, 1, 1), (64, 1, 1), args, traffic)
    return traffic, address


class TestTraffic:
    def test_a_coalesced_load(self):
        traffic, address = measure("if (TID < 48) out[TID] = in[blockIdx.x * 48 + TID];")
        assert set(traffic.loads["width"]) == {4}
        assert_same(traffic.loads["address"] - int(address), 4 * np.arange(96))
        assert_same(traffic.loads["thread"] // 32, np.repeat([0, 1, 2, 3], [32, 16, 32, 16]))
        assert_same(traffic.read_counts(address, 400), np.arange(400) < 384)
        assert traffic.partial_sectors(address, 4096) == 0

    def test_a_broadcast_counts_once_for_each_warp(self):
        traffic, address = measure("out[TID] = in[1];")
        assert_same(traffic.read_counts(address + 2, 4), [0, 0, 4, 4])
        assert traffic.partial_sectors(address, 4096) == 4

    def test_a_strided_load_wastes_sectors(self):
        traffic, address = measure("out[TID] = in[2 * TID];")
        assert traffic.partial_sectors(address, 4096) == 4 * 8
        assert traffic.partial_sectors(address, 64) == 2 * 2

    @pytest.mark.parametrize(
        ("body", "per_warp"),
        [
            ("v[TID] = 0;", 0),
            ("v[2 * TID] = 0;", 1),
            ("v[32 * TID] = 0;", 31),
            ("v[31 * TID] = 0;", 0),
            ("((volatile u8*)s)[TID] = 0;", 0),
            ("v[TID] = 0; __syncthreads(); out[TID] = v[TID / 8];", 0),
            ("((volatile u64*)s)[TID] = 0;", 0),
            ("((volatile u64*)s)[2 * TID] = 0;", 2),
            ("STORE16(TID);", 0),
            ("STORE16(2 * TID);", 4),
        ],
    )
    def test_bank_conflicts(self, body, per_warp):
        traffic, _ = measure(f"""volatile int* v = s;
            auto STORE16 = [&](int i) {{ asm volatile("st.v4.u32 [%0], {{0, 0, 0, 0}};"
                                                      :: "l"(s + 4 * i) : "memory"); }};
            {body}""")
        assert traffic.shared_accesses.size
        assert traffic.bank_conflicts(in_loops_only=False) == 4 * per_warp

    def test_conflicts_in_loops_that_load(self):
        traffic, _ = measure("""volatile int* v = s;
            for (int i = 0; i < rounds; i++) v[2 * TID] = in[i];
            __syncthreads();
            for (int i = 0; i < rounds; i++) v[4 * TID] = i;""")
        assert traffic.bank_conflicts(in_loops_only=True) == 4 * 3
        assert traffic.bank_conflicts(in_loops_only=False) == 4 * 3 * (1 + 3)


RING = r"""
#define COPY(to, from) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" \
    ::"r"(u32(__cvta_generic_to_shared(to))), "l"(from) : "memory")
#define COMMIT asm volatile("cp.async.commit_group;" ::: "memory")
#define WAIT(n) asm volatile("cp.async.wait_group " #n ";" ::: "memory")
KERNEL test(u32* out, const u32* in) {
  extern __shared__ __align__(16) u32 ring[];
  COPY(ring + 4 * TID, in + 4 * TID); COMMIT;
  COPY(ring + 128 + 4 * TID, in + 128 + 4 * TID); COMMIT;
  WAIT(1); __syncwarp();
  out[TID] = ring[127 - TID];
  __syncwarp(); COPY(ring + 4 * TID, in + 256 + 4 * TID); COMMIT;
  WAIT(0); __syncwarp();
  out[TID] += ring[TID] + ring[128 + TID];
}"""


def test_a_ring_of_asynchronous_copies():
    out, given = np.zeros(32, np.uint32), np.arange(384, dtype=np.uint32) ** 2
    run(RING, out, given, shared_bytes=1024)
    assert (out == given[127:95:-1] + given[256:288] + given[128:160]).all()


@pytest.mark.parametrize(
    "old, new, shared_bytes, message",
    [
        ("WAIT(1)", "WAIT(2)", 1024, "cp.async"),
        ("ring[127 - TID]", "ring[255 - TID]", 1024, "cp.async"),
        ("WAIT(1); __syncwarp();", "WAIT(1);", 1024, "race"),
        ("__syncwarp(); COPY", "COPY", 1024, "race"),
        ("", "", 1008, "shared"),
    ],
    ids=["weak wait", "next stage", "another lane's copy", "early refill", "too little memory"],
)
def test_a_misused_ring_faults(old, new, shared_bytes, message):
    arrays = np.zeros(32, np.uint32), np.zeros(384, np.uint32)
    with pytest.raises(Fault, match=message):
        run(RING.replace(old, new), *arrays, shared_bytes=shared_bytes)
