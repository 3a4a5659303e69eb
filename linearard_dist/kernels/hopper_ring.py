"""What the Hopper kernels share, in Gluon (Triton's explicit dialect): a ring of tiles, and two groups that read it.

One producer warp streams tiles by TMA into a ring of shared-memory slots. Two warp groups hold 64 rows each, their own,
and multiply them with each tile, the far rows. The groups start their matrix products alternately (ping-pong), so that
those of one group overlap the exponentials of the other. Padding must arrive as zeros.
"""

import functools

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from linearard_dist.kernels.launch import Descriptor

GROUP_ROWS = gl.constexpr(64)
OWN = gl.constexpr(128)
_TILE_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
OPERAND_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
_VECTOR_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1))

_copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # renamed after Triton 3.6


@gluon.constexpr_function
def product_layout(columns):
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns):
    return gl.DotOperandLayout(operand_index=0, parent=product_layout(columns), k_width=2)


@gluon.jit
def new_ring(tiles, SLOTS: gl.constexpr, VECTORS: gl.constexpr):
    """Per slot: each model's tile, per-column vectors, and "filled" and "free" barriers. Per group: its turn."""
    tile_s = gl.allocate_shared_memory(tiles.dtype, [SLOTS] + tiles.block_type.shape, tiles.layout)  # noqa: RUF005
    tile_t = gl.allocate_shared_memory(tiles.dtype, [SLOTS] + tiles.block_type.shape, tiles.layout)  # noqa: RUF005
    columns = gl.allocate_shared_memory(gl.float32, [SLOTS * VECTORS, tiles.block_type.shape[2]], _VECTOR_LAYOUT)
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), count=1)
        mbarrier.init(free.index(slot), count=2)
    turn = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for group in gl.static_range(2):
        mbarrier.init(turn.index(group), count=1)
    hopper.fence_async_shared()
    return tile_s, tile_t, columns, filled, free, turn


@gluon.jit
def fill(ring, tiles_s, tiles_t, vectors, route, step, VECTORS: gl.constexpr):
    """Fill the ring with tiles `low` to `high` of `members` heads in turn, and with as many planes of `vectors`.

    `step` counts the tiles that the ring has had before. Returns the new count.
    """
    tile_s, tile_t, columns, filled, free, _ = ring
    batch, head, members, low, high, vector_start, padded, plane = route
    SLOTS: gl.constexpr = tile_s.shape[0]
    WALK: gl.constexpr = tile_s.shape[3]
    for member in range(members):
        for start in range(low * WALK, high * WALK, WALK):
            slot = step % SLOTS
            mbarrier.wait(free.index(slot), (step // SLOTS & 1) ^ 1)
            done = filled.index(slot)
            mbarrier.expect(done, 2 * tiles_s.block_type.nbytes + VECTORS * WALK * 4)
            _copy_in(tiles_t, [batch, head + member, start, 0], done, tile_t.index(slot))
            _copy_in(tiles_s, [batch, head + member, start, 0], done, tile_s.index(slot))
            for n in gl.static_range(VECTORS):
                index = vector_start + member * padded + n * plane + start
                _copy_in(vectors, [index], done, columns.index(slot * VECTORS + n))
            step += 1
    return step


@gluon.jit
def stream(ring, tiles_s, tiles_t, vectors, route, VECTORS: gl.constexpr):
    """The producer of a kernel with one route."""
    fill(ring, tiles_s, tiles_t, vectors, route, gl.to_tensor(0), VECTORS)


@gluon.jit
def own_pointers(base, strides, batch, head, first, length, D: gl.constexpr, WIDTH: gl.constexpr, L: gl.constexpr):
    rows = first + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, L))
    dims = gl.arange(0, WIDTH, gl.SliceLayout(0, L))
    base += batch.to(gl.int64) * strides[0] + head.to(gl.int64) * strides[1]
    inside = (rows < length)[:, None] & (dims < D)[None, :]
    return base + rows.to(gl.int64)[:, None] * strides[2] + dims[None, :], inside


@gluon.jit
def load_own(ring, base, strides, batch, head, first, length, D: gl.constexpr, PARKED: gl.constexpr):
    """A group's 64 rows, held for the whole walk in registers, or else parked in shared memory."""
    LAYOUT: gl.constexpr = operand_layout(ring[0].shape[3])
    pointers, inside = own_pointers(base, strides, batch, head, first, length, D, ring[0].shape[4], LAYOUT)
    own = gl.load(pointers, mask=inside, other=0.0)
    if PARKED:
        own = gl.allocate_shared_memory(own.dtype, own.shape, OPERAND_LAYOUT, own)
        hopper.fence_async_shared()
    return own


@gluon.jit
def start_logits(ring, own_s, own_t, first, step, IN_TURN: gl.constexpr):
    """Wait for a tile, and `IN_TURN` for the group's turn, and start both products. The teacher's is then done."""
    tile_s, tile_t, _, filled, _, turn = ring
    group = first // GROUP_ROWS & 1
    SLOTS: gl.constexpr = tile_s.shape[0]
    WALK: gl.constexpr = tile_s.shape[3]
    WIDTH: gl.constexpr = tile_s.shape[4]
    slot = step % SLOTS
    mbarrier.wait(filled.index(slot), step // SLOTS & 1)
    blank = gl.zeros([GROUP_ROWS, WALK], gl.float32, product_layout(WALK))
    far_t = tile_t.index(slot).reshape([WALK, WIDTH])
    far_s = tile_s.index(slot).reshape([WALK, WIDTH])
    if IN_TURN:
        mbarrier.wait(turn.index(group), (step ^ group ^ 1) & 1)
    t = hopper.warpgroup_mma(own_t, far_t.permute((1, 0)), blank, use_acc=False, is_async=True)
    s = hopper.warpgroup_mma(own_s, far_s.permute((1, 0)), blank, use_acc=False, is_async=True)
    t = hopper.warpgroup_mma_wait(1, deps=[t])
    if IN_TURN:
        mbarrier.arrive(turn.index(group ^ 1))
    return s, t, far_s, slot


@gluon.jit
def columns_ahead(first, tile, WALK: gl.constexpr):
    """Column less row, for each entry of a tile."""
    rows = first + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, product_layout(WALK)))
    return gl.arange(0, WALK, gl.SliceLayout(0, product_layout(WALK)))[None, :] - (rows - tile * WALK)[:, None]


@gluon.jit
def load_vector(ring, index):
    """[1, columns]"""
    return ring[2].index(index).load(gl.SliceLayout(0, product_layout(ring[0].shape[3])))[None, :]


@gluon.jit
def weighted_softmax(logits, mine, ring, slot, ahead, scale2, MODEL: gl.constexpr, AS_QUERY: gl.constexpr,
                     AS_KEY: gl.constexpr):  # fmt: skip
    """One model's upstream * P for a tile, or its transpose, or their sum. `ahead` is None off the diagonal."""
    if AS_QUERY:
        as_query = gl.exp2(gl.fma(logits, scale2, -mine[MODEL][:, None])) * mine[2 + MODEL][:, None]
        as_query = as_query if ahead is None else gl.where(ahead <= 0, as_query, 0.0)
    if AS_KEY:
        top, weight = load_vector(ring, slot * 4 + MODEL), load_vector(ring, slot * 4 + 2 + MODEL)
        as_key = gl.exp2(gl.fma(logits, scale2, top * -1.0)) * weight  # `-top` costs an add
        as_key = as_key if ahead is None else gl.where(ahead >= 0, as_key, 0.0)
    return as_query + as_key if AS_QUERY and AS_KEY else as_query if AS_QUERY else as_key


@functools.lru_cache(256)
def _is_aligned(head_dim: int, strides: tuple[int, ...]) -> bool:
    return head_dim > 32 and strides[3] == 1 and all(step > 0 and step % 8 == 0 for step in (*strides[:3], head_dim))


def suits_tma(x: Tensor) -> bool:
    """Return whether the ring can stream this tensor, [batch, heads, T, D], without a copy."""
    return x.element_size() == 2 and x.data_ptr() % 16 == 0 and _is_aligned(x.shape[3], x.stride())


def tile_descriptor(x: Tensor, walk: int, width: int) -> Descriptor:
    """Describe tiles of `walk` rows of one head, padded with zeros to `width` columns."""
    return Descriptor(x, x.shape, x.stride(), [1, 1, walk, width], _TILE_LAYOUT)


def vector_descriptor(x: Tensor | None, walk: int) -> Descriptor | None:
    """Describe runs of `walk` numbers of a contiguous fp32 tensor."""
    if x is None:
        return None
    return Descriptor(x, [x.numel()], [1], [walk], _VECTOR_LAYOUT.value)
