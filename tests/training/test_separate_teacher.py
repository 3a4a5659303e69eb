"""Jobs whose teacher is not the base model. They have real ranks over gloo and real ZeRO-3."""

import shutil

import numpy as np
import pytest
import torch
import transformers

import linearard_dist as ld
from linearard_dist.errors import InputError
from linearard_dist.evaluation.command import run_target
from linearard_dist.models.fingerprint import fingerprint, weights_hash
from linearard_dist.models.spec import read_spec
from linearard_dist.parallel.hardware import Hardware
from linearard_dist.planning.planner import make_plan
from linearard_dist.planning.schedule import steps
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.token_cache import load_sampler
from tests.support import crew, dense, jobs, teachers, tiny
from tests.support.jobs import layout

# The mix is beyond the student's native length and within the teacher's, and leaves a second replica without a sample.
STAGES = [
    {"seq_len": 29, "batch": 2, "steps": 2, "lr": 1e-3, "warmup": 1, "loss": {"logit": 1, "lm": 1},
     "mix": [{"seq_len": 71, "loss": {"logit": 1}}]},
]  # fmt: skip


@pytest.fixture(scope="module")
def train():
    with crew.of(3) as train:
        yield train


@pytest.fixture(scope="module")
def alone(assets, tmp_path_factory, train):
    folder = tmp_path_factory.mktemp("alone")
    return train(assets.recipe(folder, "memory.frozen=resident", teacher=str(teachers.larger(assets)), stages=STAGES))


def first_step(run):
    """Each batch of the run's first step, with its tokens, positions and weights."""
    recipe = run.read_recipe()
    sampler = load_sampler(run, recipe, 128)
    for batch in next(steps(make_plan(recipe, len(jobs.ranks(run)), Hardware("cpu", 8, False)))).batches:
        samples = [sampler.sample(index, batch.batch_spec, batch.skipped) for index in batch.samples]
        names = ("tokens", "positions", "weights")
        yield batch, [torch.tensor(np.stack([getattr(sample, name) for sample in samples])) for name in names]


def assert_first_logit_is_plain_transformers(run):
    recipe = run.read_recipe()
    student = transformers.AutoModelForCausalLM.from_pretrained(recipe.model, config=read_spec(recipe).student_config)
    teacher = transformers.AutoModelForCausalLM.from_pretrained(recipe.teacher)
    for name, (_, (tokens, _, _)) in zip(("logit", "mix0/logit"), first_step(run), strict=True):
        expected = teachers.plain_kl(student, teacher, tokens)
        assert jobs.figures(run)[0][name] == pytest.approx(expected, rel=1e-5)


def test_the_first_logit_of_a_larger_teacher_is_plain_transformers(alone):
    assert_first_logit_is_plain_transformers(alone)


@pytest.mark.parametrize(
    "overrides",
    [
        [*layout(0, 2), "memory.frozen=sharded"],
        [*layout(0, 2, 2), "memory.frozen=resident"],
        [*layout(1, 2), "memory.frozen=resident"],
        [*layout(1, 2, 2), "memory.frozen=sharded"],
    ],
    ids=" ".join,
)
def test_a_larger_teacher_teaches_the_same_on_any_layout(assets, tmp_path, train, alone, overrides):
    keys = {"teacher": str(teachers.larger(assets)), "stages": STAGES}
    run = train(assets.recipe(tmp_path / "run", tiny.small_buckets(tmp_path), *overrides, **keys))
    assert_first_logit_is_plain_transformers(run)
    jobs.assert_agree(run, alone)


def test_a_tied_teacher_teaches_a_student_with_more_padding_all_of_whose_weights_train(assets, tmp_path, train):
    keys = {"model": teachers.larger(assets), "teacher": str(assets.model("roomy", tie_word_embeddings=True))}
    recipe = assets.recipe(tmp_path, *layout(1, 2), "tune.method=full", "rope.factor=1", stages=STAGES, **keys)
    assert_first_logit_is_plain_transformers(train(recipe))


def test_every_term_applies_to_a_grouped_teacher_of_the_same_shape(assets, tmp_path, train):
    teacher = assets.model(initializer_range=0.1, rope_theta=500.0, max_position_embeddings=24)
    stages = [{"seq_len": 29, "steps": 1, "lr": 1e-3, "loss": tiny.ALL_TERMS, "layers": "all"}]
    run = train(assets.recipe(tmp_path, *layout(0, 2, 2), teacher=str(teacher), stages=stages))
    recipe = run.read_recipe()
    ((batch, columns),) = first_step(run)
    assert batch.grouping == (6, 2)  # within the student's native length, and beyond the teacher's
    student = dense.load(recipe.model, read_spec(recipe).student_config)
    expected = dense.terms(student, dense.load(teacher), *columns, [0, 1], batch.grouping, False)
    (row,) = jobs.figures(run)
    for name in tiny.ALL_TERMS:
        assert row[name] == pytest.approx(expected[name].item(), rel=1e-4)


def test_a_run_resumes_only_with_its_teacher_and_exports_without_it(assets, tmp_path, train, alone):
    run = RunFolder(shutil.copytree(alone.path, tmp_path / "run"))
    moved = shutil.copytree(teachers.larger(assets), tmp_path / "moved")
    longer = {"teacher": str(moved), "stages": STAGES * 2}
    assert len(jobs.figures(train(assets.recipe(run.path, **longer)))) == 4
    assert run.read_manifest()["fingerprints"]["teacher"] == fingerprint(str(moved))

    with pytest.raises(ld.InputError, match="teacher was a separate model, now the default"):
        jobs.train(assets.recipe(run.path, stages=STAGES * 2))
    content = (moved / "model.safetensors").read_bytes()
    (moved / "model.safetensors").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(ld.InputError, match="teacher: this is not the teacher that the run began with"):
        jobs.train(assets.recipe(run.path, **longer))

    shutil.rmtree(moved)
    assert "Its teacher was moved" in (ld.export(run.path) / "README.md").read_text()


def test_a_scaled_model_is_repaired_from_its_original(assets, tmp_path):
    original = shutil.copytree(assets.model("roomy"), tmp_path / "original")
    scaled = teachers.scaled_and_trained(original, tmp_path / "scaled")
    small = "eval={short_windows: 2, chats: 0, needles: 0, lookups: 0, tail_windows: 2}"
    run = ld.extend(scaled, small, teacher=original, data=[assets.text], tokens="7k", output=tmp_path / "run")

    before, after = (transformers.AutoConfig.from_pretrained(folder) for folder in (scaled, run.model))
    assert (after.max_position_embeddings, after.rope_parameters) == (512, before.rope_parameters)
    short, long = RunFolder(run.path).read_recipe().stages
    assert (short.seq_len, long.seq_len) == (128, 512)
    assert min(run.metrics[0]["mix0/vv"], run.metrics[-1]["qq"]) > 0

    judged = run.evaluation["models"]
    assert judged["teacher"]["weights"] == weights_hash(str(original))
    assert judged["untrained"]["weights"] == weights_hash(str(scaled))
    assert (run.evaluation["suite"]["native_length"], run.evaluation["suite"]["target_length"]) == (256, 512)
    assert "# scaled, repaired at 512 tokens" in (run.model / "README.md").read_text()

    tokens = torch.tensor([tiny.tokenizer()(" ".join(tiny.documents(2)))["input_ids"][:128]])
    teacher, untrained, trained = map(transformers.AutoModelForCausalLM.from_pretrained, (original, scaled, run.model))
    assert teachers.plain_kl(trained, teacher, tokens) < teachers.plain_kl(untrained, teacher, tokens)

    folder = RunFolder(run.path)
    moved = str(original.rename(tmp_path / "moved"))
    assert run_target(folder, folder, moved).models["teacher"].source == moved
    assert ld.evaluate(run.path, teacher=moved)["models"]["teacher"]["weights"] == weights_hash(moved)
    for wrong in (None, str(scaled)):
        with pytest.raises(InputError, match="name it with --teacher"):
            run_target(folder, folder, wrong)
