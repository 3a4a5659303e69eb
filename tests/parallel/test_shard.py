from hypothesis import given
from hypothesis import strategies as st

from linearard_dist.parallel.shard import Shard


@given(st.integers(1, 8), st.integers(1, 8), st.integers(64, 999), st.data())
def test_every_token_and_head_is_counted_once_and_meets_its_own_keys(kv_heads, group, length, data):
    heads = kv_heads * group
    ranks = data.draw(st.integers(1, heads))
    shards = [Shard(length, heads, kv_heads, rank, ranks) for rank in range(ranks)]
    for name, total in (("tokens", length), ("queries", heads), ("owned_keys", kv_heads)):
        assert [n for shard in shards for n in range(total)[getattr(shard, name)]] == list(range(total))
    for shard in shards:
        keys = iter(range(kv_heads)[shard.keys])
        served = [
            key
            for queries, count in shard.segments()
            for key in [next(keys) for _ in range(count)]
            for _ in range(queries // count)
        ]
        assert served == [head // group for head in range(heads)[shard.queries]]
        assert served
