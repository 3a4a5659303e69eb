"""Causal attention KL for Hopper GPUs, on the schedule of `hopper_ring`.

The arithmetic and the launchers' arguments are those of `kl_triton`, where the tensor cores idle while exponentials are
taken. Each block of rows sums its own gradient, so every run gives the same bits.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from linearard_dist.kernels.hopper_ring import (
    GROUP_ROWS,
    OWN,
    columns_ahead,
    load_own,
    load_vector,
    new_ring,
    operand_layout,
    own_pointers,
    product_layout,
    start_logits,
    stream,
    suits_tma,
    tile_descriptor,
    vector_descriptor,
    weighted_softmax,
)
from linearard_dist.kernels.kl_stats import HEADROOM, new_stats, padded_length
from linearard_dist.kernels.launch import Launcher
from linearard_dist.kernels.tiles import FAR_BELOW, LOG2E, padded_width

_HEADROOM = gl.constexpr(HEADROOM)


class Tiling(NamedTuple):
    """The kernels' last three arguments. The tables below hold one for each padded head size."""

    walk: int  # columns in a tile
    slots: int  # tiles in the ring
    parked: int = 0  # how many of the two models keep their own rows in shared memory, for want of registers


FORWARD_TILINGS = {64: Tiling(128, 4), 128: Tiling(128, 3), 256: Tiling(64, 3)}
BACKWARD_TILINGS = {64: Tiling(128, 4), 128: Tiling(64, 4), 256: Tiling(32, 3, parked=2)}


@gluon.jit
def _by_lane(tile):
    """[rows, pairs, 4, 2]. Four threads share a row, and the third axis says which of them holds an entry."""
    return tile.reshape([GROUP_ROWS, tile.shape[1] // 8, 4, 2])


@gluon.jit
def _lane_sum(x):
    return gl.sum(gl.sum(x, 1), 2)


@gluon.jit
def _lane_max(x, AS_INTEGERS: gl.constexpr):
    """As integers it takes half the instructions, but where no entry reaches 0, it returns any of them."""
    if AS_INTEGERS:
        x = x.to(gl.int32, bitcast=True)
    return gl.max(gl.max(x, 1), 2).to(gl.float32, bitcast=True)


@gluon.jit
def _exponents(logits, top, ring, first, step, scale2, hidden,
               SELF: gl.constexpr, MASKED: gl.constexpr, DIAGONAL: gl.constexpr):  # fmt: skip
    """Logits in base 2 less the lane's new top, by lane, and that top."""
    if MASKED:
        logits = gl.fma(load_vector(ring, step % ring[0].shape[0]), hidden, logits)
    if DIAGONAL:
        logits = gl.where(columns_ahead(first, step, logits.shape[1]) <= 0, logits, hidden)
    logits = _by_lane(logits)
    top = gl.maximum(top, _lane_max(logits, SELF) * scale2)  # a self-relation's tops begin at 0
    return gl.fma(logits, scale2, -top.expand_dims(2).expand_dims(1)), top


@gluon.jit
def _rescaled(state, new_s, new_t):
    """The three sums of `state`, relative to these higher tops."""
    top_s, top_t, sum_s, sum_t, gap = state
    shift_s = top_s - new_s
    shift_t = top_t - new_t
    decay = gl.exp2(shift_t)
    return sum_s * gl.exp2(shift_s), sum_t * decay, decay * (gap + sum_t * (shift_t - shift_s))


@gluon.jit
def _forward_step(ring, own_s, own_t, state, first, step, scale2, hidden,
                  SELF: gl.constexpr, MASKED: gl.constexpr, DIAGONAL: gl.constexpr):  # fmt: skip
    """Each thread keeps an online softmax of its own columns, [rows, 4], so no step exchanges between threads."""
    s, t, _, slot = start_logits(ring, own_s, own_t, first, step, True)
    xt, top_t = _exponents(t, state[1], ring, first, step, scale2, hidden, SELF, MASKED, DIAGONAL)
    s = hopper.warpgroup_mma_wait(0, deps=[s])
    xs, top_s = _exponents(s, state[0], ring, first, step, scale2, hidden, SELF, MASKED, DIAGONAL)
    ps, pt = gl.exp2(xs), gl.exp2(xt)
    mbarrier.arrive(ring[4].index(slot))
    sum_s, sum_t, gap = _rescaled(state, top_s, top_t)
    return top_s, top_t, sum_s + _lane_sum(ps), sum_t + _lane_sum(pt), gap + _lane_sum(pt * (xt - xs))


@gluon.jit
def _forward_group(ring, job, route, first, D: gl.constexpr, SELF: gl.constexpr, MASKED: gl.constexpr,
                   PARKED: gl.constexpr):  # fmt: skip
    qs, qt, qs_strides, qt_strides, padding, kl, stats, head, pair, length, scale2 = job
    batch, _, _, _, count, _, padded, plane = route
    WALK: gl.constexpr = ring[0].shape[3]
    own_s = load_own(ring, qs, qs_strides, batch, head, first, length, D, PARKED > 0)
    own_t = load_own(ring, qt, qt_strides, batch, head, first, length, D, PARKED > 1)
    hidden = FAR_BELOW / gl.maximum(scale2, 1.0)  # finite when scaled
    zero = _lane_sum(_by_lane(gl.zeros([GROUP_ROWS, WALK], gl.float32, product_layout(WALK))))
    # The tops begin above hidden logits, which thus weigh nothing even before a visible one. A self-relation's row
    # reaches 0 in any case, since its diagonal is a squared norm.
    floor = zero if SELF else zero + hidden * scale2 * 0.5
    state = (floor, floor, zero, zero, zero)
    for step in range(first // WALK):
        state = _forward_step(ring, own_s, own_t, state, first, step, scale2, hidden, SELF, MASKED, False)
    for step in range(first // WALK, count):
        state = _forward_step(ring, own_s, own_t, state, first, step, scale2, hidden, SELF, MASKED, True)

    top_s = gl.max(state[0], 1)
    top_t = gl.max(state[1], 1)
    sum_s, sum_t, gap = _rescaled(state, top_s[:, None], top_t[:, None])
    sum_s, sum_t, gap = gl.sum(sum_s, 1), gl.sum(sum_t, 1), gl.sum(gap, 1)
    rows = first + gl.arange(0, GROUP_ROWS, top_s.type.layout)
    real = rows < length
    if MASKED:
        real &= gl.load(padding + batch * padded + rows) == 0
    value = gap / sum_t * 0.6931471805599453 + (gl.log(sum_s) - gl.log(sum_t))
    gl.store(kl + pair * length + rows, gl.where(real, value, 0.0), mask=rows < length)
    stats += pair * padded + rows
    gl.store(stats, gl.where(real, top_s, 0.0))
    gl.store(stats + plane, gl.where(real, top_t, 0.0))
    gl.store(stats + 2 * plane, gl.where(real, _HEADROOM / sum_s, 0.0))
    gl.store(stats + 3 * plane, gl.where(real, _HEADROOM / sum_t, 0.0))


@gluon.jit(do_not_specialize=["heads", "group", "length"])
def _forward(
    qs, qt, tiles_s, tiles_t, padding, vectors, kl, stats, scale2,
    qs_strides, qt_strides, plane, heads, group, length, padded,
    D: gl.constexpr, SELF: gl.constexpr, MASKED: gl.constexpr,
    WALK: gl.constexpr, SLOTS: gl.constexpr, PARKED: gl.constexpr,
):  # fmt: skip
    blocks = padded // OWN
    pair = gl.program_id(0) // blocks
    first = (blocks - 1 - gl.program_id(0) % blocks) * OWN  # the longest rows start first
    batch, head = pair // heads, pair % heads
    ring = new_ring(tiles_s, SLOTS, 1)
    job = (qs, qt, qs_strides, qt_strides, padding, kl, stats, head, pair, length, scale2)
    route = (batch, head // group, 1, 0, (first + OWN) // WALK, batch * padded, padded, plane)
    VECTORS: gl.constexpr = 1 if MASKED else 0
    gl.warp_specialize(
        [
            (_forward_group, (ring, job, route, first, D, SELF, MASKED, PARKED)),
            (_forward_group, (ring, job, route, first + GROUP_ROWS, D, SELF, MASKED, PARKED)),
            (stream, (ring, tiles_s, tiles_t, vectors, route, VECTORS)),
        ],
        [4, 1],
        [240, 24],
    )


@gluon.jit
def _backward_zone(ring, own, total, low, high, lead, AS_QUERY: gl.constexpr, AS_KEY: gl.constexpr,
                   MASKED: gl.constexpr, DIAGONAL: gl.constexpr):  # fmt: skip
    """Add tiles `low` to `high` to the gradient. The ring's count of steps is `lead` more than a tile's number."""
    own_s, own_t, mine, first, scale2 = own
    for tile in range(low, high):
        s, t, far_s, slot = start_logits(ring, own_s, own_t, first, lead + tile, True)
        ahead = columns_ahead(first, tile, t.shape[1]) if DIAGONAL else None
        pt = weighted_softmax(t, mine, ring, slot, ahead, scale2, 1, AS_QUERY, AS_KEY)
        s = hopper.warpgroup_mma_wait(0, deps=[s])
        g = weighted_softmax(s, mine, ring, slot, ahead, scale2, 0, AS_QUERY, AS_KEY) - pt
        if MASKED:
            g = gl.where(load_vector(ring, slot) == 0, g, 0.0)
        g = gl.convert_layout(g.to(own_s.dtype), operand_layout(total.shape[1]))
        total = hopper.warpgroup_mma(g, far_s, total)
        mbarrier.arrive(ring[4].index(slot))
    return total


@gluon.jit
def _backward_group(ring, job, route, first, D: gl.constexpr, AS_QUERY: gl.constexpr, AS_KEY: gl.constexpr,
                    MASKED: gl.constexpr, PARKED: gl.constexpr):  # fmt: skip
    xs, xt, xs_strides, xt_strides, stats, factor, out, out_strides, head, pair, length, scale2, gain = job
    batch, _, members, low, high, _, padded, plane = route
    WALK: gl.constexpr = ring[0].shape[3]
    WIDTH: gl.constexpr = ring[0].shape[4]
    own_s = load_own(ring, xs, xs_strides, batch, head, first, length, D, PARKED > 0)
    own_t = load_own(ring, xt, xt_strides, batch, head, first, length, D, PARKED > 1)
    stats += pair * padded + first + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, product_layout(WALK)))
    mine = (gl.load(stats), gl.load(stats + plane), gl.load(stats + 2 * plane), gl.load(stats + 3 * plane))
    own = (own_s, own_t, mine, first, scale2)

    # Both groups take every tile of the route, so where it starts or ends at the diagonal, that is 128 columns wide.
    on = first // WALK if AS_QUERY else low
    after = gl.cdiv(first + GROUP_ROWS, WALK) if AS_KEY else high
    total = gl.zeros([GROUP_ROWS, WIDTH], gl.float32, product_layout(WIDTH))
    for member in range(1 if AS_QUERY else members):
        lead = member * (high - low) - low
        if AS_QUERY:
            total = _backward_zone(ring, own, total, low, on, lead, True, False, MASKED, False)
        total = _backward_zone(ring, own, total, on, after, lead, AS_QUERY, AS_KEY, MASKED, True)
        if AS_KEY:
            total = _backward_zone(ring, own, total, after, high, lead, False, True, MASKED, False)
    pointers, inside = own_pointers(out, out_strides, batch, head, first, length, D, WIDTH, product_layout(WIDTH))
    gl.store(pointers, (total * (gl.load(factor) * gain)).to(own_s.dtype), mask=inside)


@gluon.jit(do_not_specialize=["factor", "heads", "far_heads", "length"])
def _backward(
    xs, xt, tiles_s, tiles_t, vectors, stats, factor, out, scale2, gain,
    xs_strides, xt_strides, out_strides, plane, heads, far_heads, length, padded,
    D: gl.constexpr, AS_QUERY: gl.constexpr, AS_KEY: gl.constexpr, MASKED: gl.constexpr,
    WALK: gl.constexpr, SLOTS: gl.constexpr, PARKED: gl.constexpr,
):  # fmt: skip
    blocks = padded // OWN
    pair = gl.program_id(0) // blocks
    block = gl.program_id(0) % blocks
    first = (block if AS_KEY else blocks - 1 - block) * OWN  # the longest walks start first
    batch, head = pair // heads, pair % heads
    far_head = head * far_heads // heads
    ring = new_ring(tiles_s, SLOTS, 4 if AS_KEY else 1)
    job = (xs, xt, xs_strides, xt_strides, stats, factor, out, out_strides, head, pair, length, scale2, gain)
    members = 1 if AS_QUERY else far_heads // heads  # a key head meets every query head of its group
    low = 0 if AS_QUERY else first // WALK
    high = (padded if AS_KEY else first + OWN) // WALK
    vector_start = (batch * far_heads + far_head if AS_KEY else batch) * padded
    route = (batch, far_head, members, low, high, vector_start, padded, plane)
    VECTORS: gl.constexpr = 4 if AS_KEY else 1 if MASKED else 0
    gl.warp_specialize(
        [
            (_backward_group, (ring, job, route, first, D, AS_QUERY, AS_KEY, MASKED, PARKED)),
            (_backward_group, (ring, job, route, first + GROUP_ROWS, D, AS_QUERY, AS_KEY, MASKED, PARKED)),
            (stream, (ring, tiles_s, tiles_t, vectors, route, VECTORS)),
        ],
        [4, 1],
        [240, 24],
    )


_launch_forward = Launcher(_forward, maxnreg=168)
_launch_backward = Launcher(_backward, maxnreg=168)


def supports(x: Tensor) -> bool:
    """Return whether the ring can stream this tensor, and its statistics fit 32-bit offsets."""
    batch, heads, length, _ = x.shape
    return suits_tma(x) and 4 * batch * heads * padded_length(length) < 2**31


def _padding(mask: Tensor, stats: Tensor) -> Tensor:
    """Return fp32 [batch, padded T], which is 1 where the mask is false."""
    padding = stats.new_zeros((len(mask), stats.shape[-1]))
    torch.logical_not(mask, out=padding[:, : mask.shape[1]])
    return padding


def forward(
    qs: Tensor, ks: Tensor, qt: Tensor, kt: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Do what `kl_triton.forward` does, for causal attention and tensors that `supports` accepts."""
    assert causal
    batch, heads, length, head_dim = qs.shape
    width = padded_width(head_dim)
    padded = padded_length(length)
    tiling = FORWARD_TILINGS[width]
    kl = qs.new_empty((batch, heads, length), dtype=torch.float32)
    stats = new_stats(qs)
    padding = None if mask is None else _padding(mask, stats)
    plane = batch * heads * padded
    _launch_forward(
        plane // OWN.value,
        (qs, qt, tile_descriptor(ks, tiling.walk, width), tile_descriptor(kt, tiling.walk, width), padding,
         vector_descriptor(padding, tiling.walk), kl, stats, scale * LOG2E),
        (qs.stride()[:3], qt.stride()[:3], plane, heads, heads // ks.shape[1], length, padded,
         head_dim, ks is qs and kt is qt, mask is not None, *tiling),
    )  # fmt: skip
    return kl, stats


def backward(
    own: tuple[Tensor, Tensor],
    far: tuple[Tensor, Tensor],
    stats: Tensor,
    factor: Tensor,
    gain: float,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    *,
    as_query: bool,
    as_key: bool,
) -> Tensor:
    """Do what `kl_triton.backward` does, under the conditions of `forward`. The result is undefined at padding."""
    assert causal
    own_s, own_t = own
    far_s, far_t = far
    batch, heads, length, head_dim = own_s.shape
    width = padded_width(head_dim)
    padded = padded_length(length)
    tiling = BACKWARD_TILINGS[width]
    out = own_s.new_empty(own_s.shape)
    # A padded key's logit, 0, may lie far above its row's maximum, and overflow. Not so in a self-relation, where the
    # diagonal is a squared norm. Padded queries have no weight.
    padding = None if mask is None or as_key else _padding(mask, stats)
    _launch_backward(
        batch * heads * padded // OWN.value,
        (own_s, own_t, tile_descriptor(far_s, tiling.walk, width), tile_descriptor(far_t, tiling.walk, width),
         vector_descriptor(stats if as_key else padding, tiling.walk), stats, factor, out,
         scale * LOG2E, gain * scale / HEADROOM),
        (own_s.stride()[:3], own_t.stride()[:3], out.stride()[:3], stats.stride(0), heads, far_s.shape[1],
         length, padded, head_dim, as_query, as_key, padding is not None, *tiling),
    )  # fmt: skip
    return out
