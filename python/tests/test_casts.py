"""The casts, beside PyTorch's conversions and torchao's recipes."""

import math
from dataclasses import replace

import pytest
import snippets
import torch
from keel_torch import AmaxHistory, CastCounts, dequantize, quantize
from support import DEVICE, assert_equal, through_a_file

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SOURCES = (torch.float32, torch.bfloat16, torch.float16)
SCALINGS = ("tensor", "row", "block", "mxfp8", "nvfp4")
CAPABILITY = torch.cuda.get_device_capability() if DEVICE == "cuda" else (0, 0)
CUDA = tuple(map(int, (torch.version.cuda or "0.0").split(".")))
on_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def matrix(*shape, dtype=torch.float32, seed=1):
    """Its rows differ in size."""
    draw = torch.Generator().manual_seed(seed)
    sizes = 2 ** torch.randn((*shape[:-1], 1), generator=draw)
    return (torch.randn(shape, generator=draw) * sizes).to(DEVICE, dtype)


def bits(tensor):
    return (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).cpu()


def contents(q):
    return [bits(t) for t in (q.codes, q.scale, q.tensor_scale) if t is not None]


def converted(scaled, dtype):
    """PyTorch's conversion, which does not always saturate."""
    largest = torch.finfo(dtype).max
    return scaled.clamp(-largest, largest).to(dtype)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_one_scale_gives_pytorchs_codes(dtype, source):
    x = matrix(3, 19, 77, dtype=source)
    q, wide = quantize(x, dtype), x.float().cpu()
    scale = (torch.finfo(dtype).max / wide.abs().max().double()).float()
    assert (q.codes.dtype, q.codes.device) == (dtype, x.device)
    assert_equal(contents(q), [bits(converted(wide * scale, dtype)), 1 / scale])
    assert_equal(dequantize(q, source), (q.codes.float() * q.scale).to(source))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("source", SOURCES[1:])
def test_every_16_bit_value_converts_as_in_pytorch(source, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(source)
    finite = x.isfinite()
    q = quantize(x.to(DEVICE), scaling=AmaxHistory(dtype, device=DEVICE))  # Its scale is 1.
    assert_equal(bits(q.codes)[finite], bits(converted(x[finite].float(), dtype)))
    assert not q.codes.cpu().float()[~finite].isfinite().any()


@pytest.mark.parametrize("layout", ["cublaslt", "row_major"])
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize(("scaling", "size"), [("row", 384), ("block", 128)])
def test_fp32_scales_give_pytorchs_codes(scaling, size, dtype, layout):
    x = matrix(37, 384, dtype=torch.bfloat16)
    q, blocks = quantize(x, dtype, scaling, layout=layout), x.float().cpu().view(37, -1, size)
    scale = (blocks.abs().amax(-1, keepdim=True).double() / torch.finfo(dtype).max).float()
    codes = converted(blocks * (1 / scale), dtype)
    assert_equal(contents(q), [bits(codes).view(x.shape), scale[..., 0]])
    assert_equal(dequantize(q).cpu(), (codes.float() * scale).view(x.shape))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize(("rounding", "mode"), [("up", "RCEIL"), ("floor", "FLOOR")])
def test_mxfp8_is_torchaos(rounding, mode, dtype):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    tiled = pytest.importorskip("torchao.prototype.mx_formats.utils").to_blocked
    x = matrix(130, 160, dtype=torch.bfloat16)
    scale, codes = mx.to_mx(x.cpu(), dtype, 32, mx.ScaleCalculationMode[mode])
    for layout, expected in (("row_major", bits(scale)), ("cublaslt", tiled(bits(scale)))):
        q = quantize(x, dtype, "mxfp8", layout=layout, mx_rounding=rounding)
        assert q.scale.dtype == scale.dtype
        assert_equal(contents(q), [bits(codes), expected])
        assert_equal(dequantize(q).cpu(), mx.to_dtype(codes, scale, dtype, 32, torch.float32))


def test_nvfp4_is_torchaos():
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    tiled = pytest.importorskip("torchao.prototype.mx_formats.utils").to_blocked
    x = matrix(130, 160)
    whole = nv.per_tensor_amax_to_scale(x.cpu().abs().max())
    scale, codes = nv.nvfp4_quantize(x.cpu(), 16, whole)
    for layout, expected in (("row_major", bits(scale)), ("cublaslt", tiled(bits(scale)))):
        q = quantize(x, scaling="nvfp4", layout=layout)
        assert (q.codes.dtype, q.scale.dtype) == (torch.float4_e2m1fn_x2, E4M3)
        assert_equal(contents(q), [bits(codes), expected, whole])


@pytest.mark.parametrize("shape", [(), (5,), (0, 7), (7, 0), (2, 33, 131)])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_any_shape_comes_back_within_its_rounding(scaling, shape):
    x = torch.rand(shape, device=DEVICE) + 1
    q = quantize(x, scaling=scaling, transposed=True)
    error = 1 / 4 if scaling == "nvfp4" else 1 / 16
    torch.testing.assert_close(dequantize(q), x, rtol=error, atol=0)
    flipped = x.reshape(math.prod(shape[:-1]), math.prod(shape[-1:])).t()
    torch.testing.assert_close(dequantize(q.transposed), flipped, rtol=error, atol=0)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_transposed_copy_is_the_cast_of_the_transposed_matrix(scaling):
    x = matrix(70, 300, dtype=torch.bfloat16).requires_grad_()
    q = quantize(x, scaling=scaling, transposed=True)
    assert_equal(contents(q), contents(quantize(x, scaling=scaling)))
    assert_equal(contents(q.transposed), contents(quantize(x.t(), scaling=scaling)))


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_non_finite_value_stays_so_and_sets_no_scale(scaling):
    x = torch.ones(2, 256, device=DEVICE)
    x[0, 3], x[0, 200] = math.inf, math.nan
    q = quantize(x, scaling=scaling, count=True)
    assert q.counts() == CastCounts(512, 0, 0, 2, 1.0)
    assert not dequantize(q)[0, [3, 200]].isfinite().any()
    torch.testing.assert_close(dequantize(q)[1], x[1])


def test_what_saturates_and_what_flushes_is_counted():
    history = AmaxHistory(device=DEVICE)
    x = torch.tensor([0, 1, 500, -900, 1e-4, -1e-5, 1e-9], device=DEVICE)
    assert quantize(x, scaling=history, count=True).counts() == CastCounts(7, 2, 3, 0, 900)
    quantize(x, scaling=history)
    history.advance()
    assert history.last_counts() == CastCounts(14, 4, 6, 0, 900)


def test_stochastic_rounding_keeps_the_mean_and_follows_its_seed():
    x = torch.full((1 << 16,), 1.03, device=DEVICE)
    first, same, other = (
        dequantize(quantize(x, scaling="mxfp8", stochastic_seed=seed)) for seed in (0, 0, 2**64 - 1)
    )
    assert first.unique().tolist() == [1, 1.125]
    assert first.mean().item() == pytest.approx(1.03, abs=1e-3)  # Five deviations.
    assert torch.equal(first, same) and not torch.equal(first, other)


def cast_and_advance(history, *values):
    q = quantize(torch.tensor(values, device=DEVICE), scaling=history)
    history.advance()
    return q


def test_a_history_gives_the_scale_of_its_largest_finite_step():
    history = AmaxHistory(length=2, margin=1, device=DEVICE)
    steps = [(7.0,), (3.5,), (math.inf, 99.0), (1.75,), (1.75,), (1.75,)]
    made = [cast_and_advance(history, *values) for values in steps]
    assert [1 / q.scale.item() for q in made] == [1, 32, 32, 32, 64, 128]
    assert [dequantize(q).item() for q in made[:2]] == [7, 3.5]


def test_a_history_resumes_from_its_state_dict():
    history, resumed = (AmaxHistory(E5M2, 3, device=DEVICE) for _ in range(2))
    for value in (9.0, 2.0):
        cast_and_advance(history, value)
    resumed.load_state_dict(through_a_file(history.state_dict()))
    for value in (3.0, 1.0, 0.5, 0.1):
        assert_equal(*(contents(cast_and_advance(each, value)) for each in (history, resumed)))
    before = resumed.scale
    for amaxes, words in (([1.0], "3 entries.*given 1"), ([1, -2.0, 1], "not negative.*-2")):
        with pytest.raises(ValueError, match=words):
            resumed.load_state_dict({"amaxes": torch.tensor(amaxes)})
    assert_equal([resumed.state_dict(), resumed.scale], [history.state_dict(), before])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: quantize(x.double()), "'x' is torch.float64"),
        (lambda x: quantize(x.to("meta")), "'x' is on meta"),
        (lambda x: quantize(x, torch.int8), "dtype under scaling='tensor'.*torch.int8"),
        (lambda x: quantize(x, E4M3, "nvfp4"), "dtype under scaling='nvfp4'.*e4m3"),
        (lambda x: quantize(x, scaling="column"), "scaling must be.*'column'"),
        (lambda x: quantize(x, layout="tiled"), "layout must be.*'tiled'"),
        (lambda x: quantize(x, mx_rounding="even"), "mx_rounding must be.*'even'"),
        (lambda x: quantize(x, stochastic_seed=-1), "stochastic_seed must be.*-1"),
        (lambda x: quantize(x, E5M2, AmaxHistory(device=DEVICE)), "history is for.*e4m3.*e5m2"),
        (lambda x: quantize(x).counts(), "count=True"),
        (lambda x: dequantize(quantize(x), torch.int32), "dtype must be.*int32"),
        (lambda x: dequantize(replace(quantize(x), shape=(9, 9))), r"codes must be.*\[9, 9\]"),
        (lambda x: dequantize(replace(quantize(x), scaling="row")), r"scale must be.*\[2, 1\]"),
        (lambda _: AmaxHistory(length=0), "length.*from 1 to 4096.*0"),
        (lambda _: AmaxHistory().load_state_dict({}), "'amaxes'.*None"),
    ],
)
def test_bad_input_is_refused(call, words):
    with pytest.raises(ValueError, match=words):
        call(matrix(2, 3))


@pytest.mark.parametrize(
    ("scaling", "runs"),
    [
        ("tensor", CAPABILITY >= (8, 9)),
        ("row", CAPABILITY >= (9, 0)),
        ("block", CAPABILITY == (9, 0) and torch.__version__ >= "2.9" and CUDA >= (12, 9)),
        ("mxfp8", CAPABILITY >= (10, 0)),
    ],
)
def test_scaled_mm_takes_the_codes_and_the_scales(scaling, runs):
    if not runs:
        pytest.skip("no GPU here has that product")
    a = quantize(matrix(256, 512), scaling=scaling)
    b = quantize(matrix(512, 128, seed=2), scaling=scaling, transposed=True).transposed
    y = torch._scaled_mm(a.codes, b.codes.t(), a.scale, b.scale.t(), out_dtype=torch.bfloat16)
    exact = dequantize(a).double() @ dequantize(b).double().t()
    assert (y - exact).norm() < exact.norm() / 2**8  # bf16's rounding.


def test_the_manuals_product():
    if DEVICE == "cuda" and CAPABILITY < (8, 9):
        pytest.skip("this GPU has no fp8 products")
    x, weight = matrix(32, 64), matrix(48, 64, seed=2)
    exact = x @ weight.t()
    assert (snippets.fp8_product(x, weight) - exact).norm() < exact.norm() / 16


def test_the_manuals_history():
    gradient = matrix(5, 9) * 1e-9
    q = snippets.delayed([gradient] * 2, DEVICE)
    assert (dequantize(q.transposed) - gradient.t()).norm() < gradient.norm() / 8


@on_cuda
@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_cuda_has_the_cpus_bits(scaling, seed):
    x = matrix(301, 1030, dtype=torch.bfloat16)
    ours, cpus = (
        quantize(each, scaling=scaling, transposed=True, stochastic_seed=seed, count=True)
        for each in (x, x.cpu())
    )
    assert_equal(*([contents(q), contents(q.transposed)] for q in (ours, cpus)))
    assert ours.counts() == cpus.counts()


@on_cuda
def test_casts_can_be_captured():
    """A capture fails if anything waits, and misses what runs on another stream."""
    x = matrix(64, 256)
    history, eager = (AmaxHistory(device=DEVICE) for _ in range(2))

    def work(history):
        made = [quantize(x, scaling=scaling, count=True) for scaling in (*SCALINGS, history)]
        history.advance()
        return [dequantize(q) for q in made]

    work(AmaxHistory(device=DEVICE))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = work(history)
    for _ in range(3):
        x *= 0.7
        graph.replay()
        assert_equal(captured, work(eager))
