"""The grouped teacher's attention for Hopper GPUs. The arithmetic is that of `grouped_attention`.

The ring of `hopper_ring` holds keys and values here. In its turn, a group starts the logits of one tile and the product
with the values of the tile before it, as FlashAttention-3 does (arXiv 2407.08608).
"""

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
    fill,
    load_own,
    new_ring,
    operand_layout,
    own_pointers,
    product_layout,
    suits_tma,
    tile_descriptor,
)
from linearard_dist.kernels.launch import Launcher
from linearard_dist.kernels.tiles import FAR_BELOW, LOG2E, padded_width

SLOTS = gl.constexpr(3)
ALL, FAR, NEAR = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)  # the keys of a tile that count


@gluon.jit
def _values(ring, step):
    return ring[1].index(step % SLOTS).reshape([OWN, ring[1].shape[4]])


@gluon.jit
def _zone(ring, q, state, job, low, high, KEYS: gl.constexpr):
    """Attend to the tiles `low` to `high`. The last one's probabilities stay in the state, for the next step."""
    keys, _, _, filled, free, turn = ring
    first, near, scale2 = job
    step, top, norm, p, total = state
    group = first // GROUP_ROWS & 1
    for tile in range(low, high):
        mbarrier.wait(filled.index(step % SLOTS), step // SLOTS & 1)
        k = keys.index(step % SLOTS).reshape([OWN, keys.shape[4]])
        before = gl.maximum(step - 1, 0)  # at the first step, `p` is 0
        blank = gl.zeros([GROUP_ROWS, OWN], gl.float32, product_layout(OWN))
        mbarrier.wait(turn.index(group), (step ^ group ^ 1) & 1)
        logits = hopper.warpgroup_mma(q, k.permute((1, 0)), blank, use_acc=False, is_async=True)
        total = hopper.warpgroup_mma(p, _values(ring, before), total, is_async=True)
        mbarrier.arrive(turn.index(group ^ 1))
        logits = hopper.warpgroup_mma_wait(1, deps=[logits])

        ahead = columns_ahead(first, tile, OWN)
        if KEYS == FAR:
            logits = gl.where(ahead <= -near, logits, float("-inf"))
        if KEYS == NEAR:
            logits = gl.where((ahead > -near) & (ahead <= 0), logits, float("-inf"))
        new_top = gl.maximum(top, gl.max(logits, 1) * scale2)
        weights = gl.exp2(gl.fma(logits, scale2, -new_top[:, None]))
        decay = gl.exp2(top - new_top)
        norm = norm * decay + gl.sum(weights, 1)
        top = new_top

        total, p = hopper.warpgroup_mma_wait(0, deps=[total, p])
        mbarrier.arrive(free.index(before % SLOTS), pred=step > 0)
        total *= gl.convert_layout(decay, gl.SliceLayout(1, total.type.layout))[:, None]
        p = gl.convert_layout(weights.to(p.dtype), p.type.layout)
        step += 1
    return step, top, norm, p, total


@gluon.jit
def _group(ring, job, tiles, first, D: gl.constexpr):
    q_near, q_far, out, q_strides, out_strides, batch, head, length, near, scale2 = job
    mixed_low, mixed_high, last = tiles
    WIDTH: gl.constexpr = ring[0].shape[4]
    norm = gl.zeros([GROUP_ROWS], gl.float32, gl.SliceLayout(1, product_layout(OWN)))
    p = gl.zeros([GROUP_ROWS, OWN], ring[0].dtype, operand_layout(WIDTH))
    total = gl.zeros([GROUP_ROWS, WIDTH], gl.float32, product_layout(WIDTH))
    state = (gl.to_tensor(0), norm + FAR_BELOW, norm, p, total)
    rows = (first, near, scale2)

    q = load_own(ring, q_far, q_strides, batch, head, first, length, D, False)
    state = _zone(ring, q, state, rows, 0, mixed_low, ALL)
    state = _zone(ring, q, state, rows, mixed_low, mixed_high, FAR)
    q = load_own(ring, q_near, q_strides, batch, head, first, length, D, False)
    state = _zone(ring, q, state, rows, mixed_low, gl.minimum(mixed_high, last), NEAR)
    state = _zone(ring, q, state, rows, mixed_high, last, ALL)
    step, _, norm, p, total = _zone(ring, q, state, rows, last, last + 1, NEAR)

    total = hopper.warpgroup_mma(p, _values(ring, step - 1), total)
    total /= gl.convert_layout(norm, gl.SliceLayout(1, product_layout(WIDTH)))[:, None]
    pointers, inside = own_pointers(out, out_strides, batch, head, first, length, D, WIDTH, product_layout(WIDTH))
    gl.store(pointers, total.to(p.dtype), mask=inside)


@gluon.jit
def _stream(ring, k_near, k_far, v, batch, head, tiles):
    mixed_low, mixed_high, last = tiles
    step = fill(ring, k_far, v, None, (batch, head, 1, 0, mixed_high, 0, 0, 0), gl.to_tensor(0), 0)
    fill(ring, k_near, v, None, (batch, head, 1, mixed_low, last + 1, 0, 0, 0), step, 0)


@gluon.jit(do_not_specialize=["heads", "group", "length", "near"])
def _attend(
    q_near, q_far, k_near, k_far, v, out, scale2, q_strides, out_strides, heads, group, length, near, D: gl.constexpr
):
    blocks = gl.cdiv(length, OWN)
    pair = gl.program_id(0) // blocks
    block = blocks - 1 - gl.program_id(0) % blocks  # the longest rows start first
    first = block * OWN
    batch, head = pair // heads, pair % heads
    # Tiles from the first to before the second have keys of both kinds, and are visited twice.
    tiles = (gl.maximum(first - near + 1, 0) // OWN, gl.cdiv(gl.maximum(first + OWN - near, 0), OWN), block)
    ring = new_ring(v, SLOTS, 1)
    job = (q_near, q_far, out, q_strides, out_strides, batch, head, length, near, scale2)
    gl.warp_specialize(
        [
            (_group, (ring, job, tiles, first, D)),
            (_group, (ring, job, tiles, first + GROUP_ROWS, D)),
            (_stream, (ring, k_near, k_far, v, batch, head // group, tiles)),
        ],
        [4, 1],
        [240, 24],
    )


_launch = Launcher(_attend, maxnreg=168)


def supports(*tensors: Tensor) -> bool:
    """Return whether this kernel takes these inputs, which are on a Hopper GPU."""
    return tensors[0].shape[3] <= 128 and all(map(suits_tma, tensors))


def forward(q_near: Tensor, k_near: Tensor, q_far: Tensor, k_far: Tensor, v: Tensor, near: int) -> Tensor:
    """Do what `grouped_attention.forward` does, for tensors that `supports` accepts."""
    assert q_near.stride() == q_far.stride()
    batch, heads, length, head_dim = q_near.shape
    tiles = [tile_descriptor(x, OWN.value, padded_width(head_dim)) for x in (k_near, k_far, v)]
    out = torch.empty_like(q_near)
    _launch(
        batch * heads * -(-length // OWN.value),
        (q_near, q_far, *tiles, out, head_dim**-0.5 * LOG2E),
        (q_near.stride()[:3], out.stride()[:3], heads, heads // v.shape[1], length, near, head_dim),
    )
    return out
