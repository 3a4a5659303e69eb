"""The backward pass of a causal self-relation on Hopper, over the lower triangle alone.

With G the gradient of the logits, that of the input X is G X + Gᵀ X. `kl_hopper` computes each tile of G twice, once
for each sum. Here a block of keys computes its tiles once. It sums Gᵀ X for its own rows, and adds each tile's G X to
the queries' rows in global memory. That takes 4 matrix products for 6, and half the exponentials. The order of those
additions varies, and so do the last bits of the result.

G X needs the halves of a tile from both warp groups, which run half a step apart. So each group writes its half to
shared memory, and one step later computes half of the product's columns.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from linearard_dist.kernels.hopper_ring import (
    GROUP_ROWS,
    OPERAND_LAYOUT,
    OWN,
    columns_ahead,
    load_own,
    new_ring,
    operand_layout,
    own_pointers,
    product_layout,
    start_logits,
    stream,
    tile_descriptor,
    vector_descriptor,
    weighted_softmax,
)
from linearard_dist.kernels.kl_stats import HEADROOM, padded_length
from linearard_dist.kernels.launch import Descriptor, Launcher, tma_add
from linearard_dist.kernels.tiles import LOG2E, padded_width

MIN_LENGTH = 8192  # below it, clearing and converting the sums costs most of what the products save
MAX_SUM_BYTES = 2**28  # of the fp32 sums of one launch, unless a single head needs more

WIDTH = gl.constexpr(128)  # the padded head size
SIDE = GROUP_ROWS  # of a tile of G, and of a group's part of G X
SLOTS = gl.constexpr(3)
# A group writes a tile of G once the other has written the one before it, and so has read those up to three before.
TILES_OF_G = gl.constexpr(3)
_SUM_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=32, rank=2)


@gluon.jit
def _load_columns(ring, base, strides, batch, head, first, length, D: gl.constexpr, GROUP: gl.constexpr):
    """This group's columns of both groups' rows, in shared memory: [2, 64, 64]."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    columns = gl.allocate_shared_memory(ring[0].dtype, [2, SIDE, SIDE], OPERAND_LAYOUT)
    base += GROUP * SIDE
    for half in gl.static_range(2):
        rows = first + half * SIDE
        pointers, inside = own_pointers(base, strides, batch, head, rows, length, D - GROUP * SIDE, SIDE, LAYOUT)
        columns.index(half).store(gl.load(pointers, mask=inside, other=0.0))
    return columns


@gluon.jit
def _start_query_gradient(exchange, own_columns, step):
    """Wait for both halves of a step's G, and start this group's part of G X."""
    halves, written = exchange
    tile = step % TILES_OF_G
    mbarrier.wait(written.index(tile), step // TILES_OF_G & 1)
    upper = halves.index(2 * tile).permute((1, 0))
    lower = halves.index(2 * tile + 1).permute((1, 0))
    product = gl.zeros([SIDE, SIDE], gl.float32, product_layout(SIDE))
    product = hopper.warpgroup_mma(upper, own_columns.index(0), product, use_acc=False, is_async=True)
    return hopper.warpgroup_mma(lower, own_columns.index(1), product, is_async=True)


@gluon.jit
def _add_query_gradient(output, product, step, GROUP: gl.constexpr):
    sum_tiles, first_row, staging = output
    tma.store_wait(0)
    staging.store(product)
    hopper.fence_async_shared()
    tma_add(sum_tiles, [first_row + step * SIDE, GROUP * SIDE], staging)


@gluon.jit
def _step(ring, exchange, own, output, total, step, GROUP: gl.constexpr, DIAGONAL: gl.constexpr, FIRST: gl.constexpr):
    """Add one tile's Gᵀ X to `total`, and the G X of the tile before it to `output`."""
    own_s, own_t, own_columns, scale2 = own
    halves, written = exchange
    s, t, far_s, slot = start_logits(ring, own_s, own_t, GROUP * SIDE, step, False)  # G keeps the groups apart
    ahead = columns_ahead(GROUP * SIDE, step, SIDE) if DIAGONAL else None
    pt = weighted_softmax(t, None, ring, slot, ahead, scale2, 1, False, True)
    s = hopper.warpgroup_mma_wait(0, deps=[s])
    g = (weighted_softmax(s, None, ring, slot, ahead, scale2, 0, False, True) - pt).to(own_s.dtype)
    operand = gl.convert_layout(g, operand_layout(WIDTH))

    if not FIRST:
        product = _start_query_gradient(exchange, own_columns, step - 1)
    total = hopper.warpgroup_mma(operand, far_s, total, is_async=True)
    halves.index(step % TILES_OF_G * 2 + GROUP).store(g)
    hopper.fence_async_shared()
    mbarrier.arrive(written.index(step % TILES_OF_G))
    if not FIRST:
        product = hopper.warpgroup_mma_wait(1, deps=[product])
        _add_query_gradient(output, product, step - 1, GROUP)
    total, _ = hopper.warpgroup_mma_wait(0, deps=[total, operand])
    mbarrier.arrive(ring[4].index(slot))
    return total


@gluon.jit
def _group(ring, exchange, job, route, D: gl.constexpr, GROUP: gl.constexpr):
    xs, xt, xs_strides, xt_strides, sums, sum_tiles, length, scale2 = job
    batch, head, _, low, high, _, _, _ = route
    first = low * SIDE
    own_s = load_own(ring, xs, xs_strides, batch, head, first + GROUP * SIDE, length, D, False)
    own_t = load_own(ring, xt, xt_strides, batch, head, first + GROUP * SIDE, length, D, False)
    own_columns = _load_columns(ring, xs, xs_strides, batch, head, first, length, D, GROUP)
    own = (own_s, own_t, own_columns, scale2)
    first_row = gl.program_id(0) * OWN  # in `sums`
    staging = gl.allocate_shared_memory(gl.float32, [SIDE, SIDE], sum_tiles.layout)
    output = (sum_tiles, first_row, staging)

    total = gl.zeros([SIDE, WIDTH], gl.float32, product_layout(WIDTH))
    total = _step(ring, exchange, own, output, total, 0, GROUP, True, True)
    total = _step(ring, exchange, own, output, total, 1, GROUP, True, False)
    for step in range(2, high - low):
        total = _step(ring, exchange, own, output, total, step, GROUP, False, False)
    last = high - low - 1
    product = hopper.warpgroup_mma_wait(0, deps=[_start_query_gradient(exchange, own_columns, last)])
    _add_query_gradient(output, product, last, GROUP)

    rows = first_row + GROUP * SIDE + gl.arange(0, SIDE, gl.SliceLayout(1, product_layout(WIDTH)))
    dims = gl.arange(0, WIDTH, gl.SliceLayout(0, product_layout(WIDTH)))
    gl.atomic_add(sums + rows.to(gl.int64)[:, None] * WIDTH + dims[None, :], total, sem="relaxed")
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["first_pair", "heads", "length"])
def _backward(
    xs, xt, tiles_s, tiles_t, vectors, sums, sum_tiles, scale2,
    xs_strides, xt_strides, plane, first_pair, heads, length, padded, D: gl.constexpr,
):  # fmt: skip
    blocks = padded // OWN
    pair = first_pair + gl.program_id(0) // blocks
    first = gl.program_id(0) % blocks * OWN  # the longest walks start first
    halves = gl.allocate_shared_memory(tiles_s.dtype, [2 * TILES_OF_G, SIDE, SIDE], OPERAND_LAYOUT)
    written = gl.allocate_shared_memory(gl.int64, [TILES_OF_G, 1], mbarrier.MBarrierLayout())
    for tile in gl.static_range(TILES_OF_G):
        mbarrier.init(written.index(tile), count=2)
    ring = new_ring(tiles_s, SLOTS, 4)
    job = (xs, xt, xs_strides, xt_strides, sums, sum_tiles, length, scale2)
    route = (pair // heads, pair % heads, 1, first // SIDE, padded // SIDE, pair * padded, padded, plane)
    gl.warp_specialize(
        [
            (_group, (ring, (halves, written), job, route, D, 0)),
            (_group, (ring, (halves, written), job, route, D, 1)),
            (stream, (ring, tiles_s, tiles_t, vectors, route, 4)),
        ],
        [4, 1],
        [240, 24],
    )


_launch = Launcher(_backward, maxnreg=168)


def is_faster(x: Tensor) -> bool:
    """Return whether this kernel takes a tensor that `kl_hopper` supports, [batch, heads, T, D], in less time."""
    return padded_width(x.shape[3]) == WIDTH.value and x.shape[2] >= MIN_LENGTH


def backward(student: Tensor, teacher: Tensor, stats: Tensor, factor: Tensor, gain: float, scale: float) -> Tensor:
    """Return the gradient of `student`, as `kl_hopper.backward` does for a tensor that is both queries and keys."""
    _, heads, length, head_dim = student.shape
    padded = padded_length(length)
    side = SIDE.value
    width = WIDTH.value
    inputs = (student, teacher, tile_descriptor(student, side, width), tile_descriptor(teacher, side, width))
    multiplier = factor.as_strided((), ()) * (gain * scale / HEADROOM)  # `factor` may be an expanded scalar
    gradient = student.new_empty(student.shape)
    pairs_at_once = max(MAX_SUM_BYTES // (4 * padded * width), 1)  # of a sequence and a head
    parts = gradient.flatten(0, 1).split(pairs_at_once)
    buffer = stats.new_empty((len(parts[0]), padded, width))
    for index, part in enumerate(parts):
        sums = buffer[: len(part)].zero_()
        rows = len(part) * padded
        sum_tiles = Descriptor(sums, [rows, width], [width, 1], [side, side], _SUM_LAYOUT)
        _launch(
            rows // OWN.value,
            (*inputs, vector_descriptor(stats, side), sums, sum_tiles, scale * LOG2E),
            (student.stride()[:3], teacher.stride()[:3], stats.stride(0), index * pairs_at_once, heads, length, padded,
             head_dim),
        )  # fmt: skip
        torch.mul(sums[:, :length, :head_dim], multiplier, out=part)
    return gradient
