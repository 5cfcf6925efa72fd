"""Every instruction set of this processor against the reference, at the edges of its vectors, tiles and buffers.

test_cpu_sanitizers.py runs this file again under ASan and UBSan, so the shapes are small.
"""

import math

import pytest
import torch

from tests.support.accuracy import DTYPES, check, check_head, check_trans, random_head, random_maps
from tests.support.small import assert_same_bits
from tests.support.steps import batches, check_gradients, gradients, random_store
from tests.support.targets import Target
from ubnet_fast import TrainingStep, functional
from ubnet_fast.backends import cpu, winograd
from ubnet_fast.backends.protocol import Spec
from ubnet_fast.backends.validation import FORMS, OUTPUTS

CPU = Target("cpu", "cpu")
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)
halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(autouse=True, params=cpu.INSTRUCTION_SETS)
def _instruction_set(request, monkeypatch):
    monkeypatch.setattr(cpu, "instruction_set", request.param)


def off_by_a_byte(h):
    memory = torch.empty(h.nbytes + 1, dtype=torch.uint8).numpy()
    return torch.frombuffer(memory, dtype=h.dtype, offset=1).view(h.shape).copy_(h)


def channels_last(h):
    return h.contiguous(memory_format=torch.channels_last)


# The last value of each is the last of its memory, where a vector that runs over is noticed.
LAYOUTS = {
    "nchw": lambda h: h,
    "channels_last": channels_last,
    "cropped": lambda h: torch.nn.functional.pad(h, (3, 0, 1, 0), value=torch.nan)[:, :, 1:, 3:],
    "transposed": lambda h: h.mT.contiguous().mT,
    "one image": lambda h: h[:1].clone().expand_as(h),
    "one channel": lambda h: h[:, :1].clone().expand_as(h),
    "some channels": lambda h: channels_last(torch.cat([h * torch.nan, h], dim=1))[:, h.shape[1] :],
    "channels outermost": lambda h: h.transpose(0, 1).contiguous().transpose(0, 1),
    "off by a byte": off_by_a_byte,
}
layouts = pytest.mark.parametrize("layout", LAYOUTS)


def laid_out(batch, shapes, layout, dtype=torch.float32):
    return [LAYOUTS[layout](h).requires_grad_() for h in random_maps(batch, shapes, CPU, dtype)]


@dtypes
@layouts
def test_pool(layout, dtype):
    shapes = [(32, 14, 14), (48, 1, 1), (32, 1, 3), (17, 3, 261), (33, 70, 9), (67, 7, 7), (530, 2, 2), (1, 5, 16)]
    shapes += [(70, 58, 3)]  # tall bands that overlap, with rows and channels left over
    shapes += [(14, 45, 47), (6, 700, 3)]  # planes large enough to be read several at once, and some left over
    shapes += [(531, 30, 9)]  # wide pixels, read several rows at once
    check(lambda name, *maps: functional.pool_levels(maps, backend=name), laid_out(2, shapes, layout, dtype), "cpu")


@dtypes
def test_every_part_of_a_transposed_square(dtype):
    """Pooling a map to its own size transposes it and back, and must change nothing."""
    for positions in range(2, 34):
        maps = random_maps(1, [(channels, 1, positions) for channels in range(1, 34)], CPU, dtype)
        assert all(map(torch.equal, functional.pool_levels(maps, (1, positions), backend="cpu"), maps))


@layouts
def test_trans(layout):
    shapes = [(530, 2, 3), (16, 9, 18), (35, 4, 5)]
    head = random_head([shape[0] for shape in shapes], 2, CPU, channels=19)
    check_trans(laid_out(4, shapes, layout), head.trans_weight, head.trans_bias, "cpu", size=(4, 5))


@pytest.mark.parametrize("rows", range(1, 14))
def test_every_height_of_a_register_block(rows):
    head = random_head([rows], rows, CPU, channels=67, size=(1, rows), kernel_size=1)
    check_head(head, laid_out(rows, [(rows, 2, 3)], "nchw"), "levels")


@layouts
def test_ortho_block(layout):
    head = random_head([1, 1], 2, CPU, channels=21, size=(5, 7), kernel_size=5)
    inputs = [*laid_out(9, [(42, 5, 7)], layout), head.conv_weight, head.conv_bias, head.spatial_weight]
    check(lambda name, *inputs: functional.ortho_block(*inputs, backend=name), inputs, "cpu")


@dtypes
@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize(("classes", "batch", "layout"), [(2, 3, "nchw"), (17, 18, "channels_last")])
def test_head(classes, batch, layout, output, dtype):
    head = random_head([32, 3], classes, CPU, dtype, channels=32, size=(4, 9))
    if layout == "channels_last":
        head.to(memory_format=torch.channels_last)
    maps = laid_out(batch, [(32, 8, 18), (3, 5, 4)], layout, dtype)
    maps[0].requires_grad_(False)
    check_head(head, maps, output)
    with torch.no_grad():
        inferred = head(maps, output)
    assert torch.equal(inferred, head(maps, output))


@pytest.mark.parametrize(("kernel", "dtype"), [(3, torch.bfloat16), (5, torch.float32), (9, torch.float32)])
@pytest.mark.parametrize("output", ["logits", "embedding"])
def test_one_class_and_one_image_which_need_no_m(output, kernel, dtype):
    head = random_head([3, 2], 1, CPU, dtype, channels=19, size=(5, 4), kernel_size=kernel)
    check_head(head, laid_out(1, [(3, 5, 4), (2, 6, 6)], "nchw", dtype), output)


@dtypes
def test_saved_buffers_need_not_start_on_a_cache_line(dtype, monkeypatch):
    def off_by_a_value(spec, device):
        return torch.empty(math.prod(spec.shape) + 1, dtype=spec.dtype)[1:].as_strided(spec.shape, spec.strides)

    monkeypatch.setattr(Spec, "empty", off_by_a_value)
    check_head(random_head([70], 2, CPU, dtype, channels=8, size=3), laid_out(2, [(70, 6, 6)], "nchw", dtype))


@dtypes
@pytest.mark.parametrize(("form", "levels", "channels"), list(zip(FORMS, [3, 1, 67], [48, 5, 2], strict=True)))
@pytest.mark.parametrize("layout", ["channels_last", "off by a byte"])
def test_ortho_loss(layout, form, levels, channels, dtype):
    head = random_head([1] * levels, 2, CPU, dtype, channels=channels)
    weights = [LAYOUTS[layout](w.detach() / 4).requires_grad_() for w in (head.conv_weight, head.spatial_weight)]
    check(lambda name, *weights: functional.ortho_loss(*weights, form=form, backend=name), weights, "cpu")


@pytest.mark.parametrize("output", ["logits", "embedding"])
def test_a_nan_stays_in_its_image(output):
    # The rows are shorter than a vector, so the loads of each image's last planes reach into the next image.
    head, maps = random_head([16], 2, CPU, channels=5, size=2), random_maps(6, [(16, 3, 3)], CPU)
    clean = head(maps, output)
    maps[0][1::2] = torch.nan
    spoiled = head(maps, output)
    assert torch.equal(spoiled[::2], clean[::2]) and spoiled[1::2].isnan().all()


@pytest.mark.parametrize(
    ("classes", "batch", "layout", "dtype"),
    [
        (1, 1, "off by a byte", torch.float32),
        (2, 19, "nchw", torch.float32),
        (3, 9, "some channels", torch.bfloat16),
        (4, 2, "cropped", torch.float16),
        (5, 17, "channels_last", torch.float32),
        (35, 18, "nchw", torch.bfloat16),
    ],
)
def test_a_training_step(classes, batch, layout, dtype):
    head = random_head([70, 3], classes, CPU, channels=19, size=(3, 5))
    if layout == "channels_last":
        head.to(memory_format=torch.channels_last)
    store = random_store(head, dtype, extras=True, images=3)
    store["maps"] = [LAYOUTS[layout](h) for h in (store["maps"][0], *random_maps(3, [(3, 7, 6)], CPU, dtype))]
    check_gradients(head, store, *batches(1, batch, images=3))


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("classes", "layout"), [(2, "channels_last"), (5, "nchw"), (33, "cropped")])
def test_a_training_step_on_levels_smaller_than_the_size(classes, layout, autocast):
    shapes = [(70, 2, 2), (3, 4, 6), (17, 1, 1), (2, 9, 3)]
    head = random_head([shape[0] for shape in shapes], classes, CPU, channels=19, size=(5, 7))
    store = random_store(head, extras=True, images=3)
    store["maps"] = [LAYOUTS[layout](h) for h in random_maps(3, shapes, CPU)]
    check_gradients(head, store, *batches(1, 5, images=3), autocast)


@layouts
def test_bfloat16_products_read_every_layout(layout):
    head = random_head([70, 3], 2, CPU, channels=19, size=(3, 7))
    store = random_store(head, torch.bfloat16, images=3)
    store["maps"] = [LAYOUTS[layout](h) for h in store["maps"]]
    dense, (rows,) = store | {"maps": [h.contiguous() for h in store["maps"]]}, batches(1, 3, images=3)
    assert_same_bits(*(gradients(TrainingStep, head, x, rows, torch.bfloat16) for x in (store, dense)))


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def converted(values, dtype):
    """Through a 1×1 convolution that changes nothing."""
    one, zero = torch.ones(1, 1, dtype=dtype), torch.zeros(1, dtype=dtype)
    maps = [values.view(-1, 1, 16, 16)]
    return functional.trans(maps, one, zero, size=16, negative_slope=1.0, backend="cpu").flatten()


@halves
def test_every_16_bit_value_is_widened_exactly(dtype):
    values = every_value(dtype)
    torch.testing.assert_close(converted(values, torch.float32), values.float(), rtol=0, atol=0, equal_nan=True)


@halves
def test_narrowing_rounds_as_pytorch_does(dtype):
    """At every tie, and on either side of it."""
    exact = every_value(dtype).float().view(torch.int32)
    ties = exact + (1 << 15 if dtype == torch.bfloat16 else 1 << 12)
    subnormal_ties = (torch.arange(2048) * 2.0**-25).view(torch.int32)
    near = torch.cat([ties, subnormal_ties])
    values = torch.cat([near - 1, near, near + 1]).view(torch.float32)
    torch.testing.assert_close(converted(values, dtype), values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("output", ["logits", "embedding"])
def test_the_bits_do_not_depend_on_the_threads(output):
    head = random_head([70, 8], 3, CPU, channels=40, size=5)
    maps = laid_out(17, [(70, 5, 5), (8, 10, 10)], "nchw")

    def results():
        loss = head(maps, output).square().sum() + head.ortho_loss()
        return loss, torch.autograd.grad(loss, [*maps, *head.parameters()], materialize_grads=True)

    assert_the_threads_do_not_matter(results)


@pytest.mark.parametrize(("classes", "autocast"), [(2, None), (5, None), (33, None), (5, torch.bfloat16)], ids=str)
def test_the_bits_of_a_training_step_do_not_depend_on_the_threads(classes, autocast):
    head = random_head([70, 8], classes, CPU, channels=20, size=3)
    store, (rows,) = random_store(head, extras=True), batches(1, 35)
    assert_the_threads_do_not_matter(lambda: gradients(TrainingStep, head, store, rows, autocast))


def assert_the_threads_do_not_matter(compute):
    def results(threads):
        torch.set_num_threads(threads)
        return compute()

    threads = torch.get_num_threads()
    try:
        torch.testing.assert_close([results(2), results(7)], [results(1)] * 2, rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)


def random_convolution(images, inputs, outputs, height, width):
    x, weight = torch.randn(images, inputs, height, width), torch.randn(outputs, inputs, 3, 3) / inputs**0.5
    return x, weight, torch.randn(outputs), torch.randn(images, outputs, height, width)


# Ragged patches, two blocks of them, and channels that end inside a chunk and inside a span.
@pytest.mark.parametrize("shape", [(1, 16, 16, 1, 1), (2, 80, 16, 7, 5), (1, 16, 80, 4, 9), (5, 16, 16, 13, 16)])
@pytest.mark.parametrize("plain", [False, True])
def test_a_convolution_by_winograd(shape, plain):
    x, weight, bias, shortcut = random_convolution(*shape)
    exact = torch.conv2d(x.double(), weight.double(), bias.double(), padding=1)
    exact = exact if plain else (exact + shortcut).relu()
    ours = winograd.convolve(x, winograd.packed(weight), bias, None if plain else shortcut, relu=not plain)
    assert ours.shape == exact.shape and (ours - exact).abs().max() < 3e-6 * exact.abs().max()


def test_a_convolution_depends_neither_on_its_batch_nor_on_the_threads_and_keeps_a_nan(monkeypatch):
    x, weight, bias, _ = random_convolution(3, 16, 144, 5, 6)
    x[0, 3, 0, 0] = torch.nan
    monkeypatch.setattr(cpu, "threads", lambda: 3)
    together = winograd.convolve(x, winograd.packed(weight), bias, None, relu=True)
    monkeypatch.setattr(cpu, "threads", lambda: 1)
    assert torch.equal(together[2:], winograd.convolve(x[2:], winograd.packed(weight), bias, None, relu=True))
    assert together[0, :, :2, :2].isnan().all()
