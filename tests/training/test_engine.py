import os

import torch

from linearard_dist.planning.plan import Hardware, make_plan
from tests.support import warm


def held_share(rank, recipe, folder):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK="0", TORCH_EXTENSIONS_DIR=str(folder / "built"))
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    from linearard_dist.training import engine, student

    plan = make_plan(recipe, 2, Hardware("cpu", 8, False))
    engine.connect(plan)
    model = student.load_weights(plan, torch.device("cpu"))
    return sum(p.numel() + p.ds_tensor.numel() for p in model.parameters()) / plan.spec.parameters


def test_students_load_straight_into_shards_and_compile_nothing(assets, tmp_path):
    with warm.context().Pool(2) as pool:
        shares = pool.starmap(held_share, [(rank, assets.recipe(tmp_path), tmp_path) for rank in range(2)])
    assert shares == [0.5, 0.5]
    assert not (tmp_path / "built").exists()
