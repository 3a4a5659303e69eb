"""What a request with a `teacher` resolves to, and which teachers are refused."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import linearard_dist as ld
from linearard_dist import actions
from linearard_dist.errors import InputError
from linearard_dist.evaluation.command import model_target
from linearard_dist.evaluation.models import models_of_run
from linearard_dist.extend import resolve
from linearard_dist.extend.calibration.probe import Probe
from linearard_dist.extend.request import load_request
from linearard_dist.models import hub
from linearard_dist.models.shared_vocabulary import check_shared_vocabulary
from linearard_dist.models.spec import read_spec
from linearard_dist.parallel.hardware import Hardware
from linearard_dist.planning import describe
from linearard_dist.planning.planner import make_plan
from linearard_dist.runs.folder import RunFolder
from tests.support import teachers, tiny
from tests.support.jobs import ROOT

CPU = Hardware("cpu", 8, False)
H100 = Hardware("cuda", 80, True)
SHAPES = ROOT / "benchmarks/shapes"


def resolved(tmp_path, model, teacher, *overrides):
    keys = {"model": model, "teacher": teacher, "output": tmp_path / "run", "stages": "auto"}
    request = load_request(keys, overrides)
    return resolve.resolve_without_weights(request, RunFolder(request.output)).recipe


def terms(batch):
    return {name for name, weight in batch.loss.model_dump().items() if weight}


def config_alone(folder, **keys):
    config = json.loads((SHAPES / "llama2-7b/config.json").read_text()) | {"num_hidden_layers": 2}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | keys))
    return folder


@pytest.mark.parametrize(("target", "long_terms"), [(256, {"logit", "lm"}), (512, {"lm"})])
def test_a_teacher_of_another_shape_gives_only_logit_and_is_never_grouped(assets, tmp_path, target, long_terms):
    recipe = resolved(tmp_path, assets.model(), teachers.larger(assets), f"rope.target_length={target}")
    short, long = recipe.stages
    assert (terms(short), terms(short.mix[0]), terms(long)) == ({"logit", "lm"}, {"logit"}, long_terms)
    plan = make_plan(recipe, 1, CPU)
    assert not any(batch_plan.grouping for batch_plan in plan.batch_plans)
    assert "of another shape, so only `logit` applies" in describe.summary(plan)
    original = models_of_run(recipe, plan.spec, RunFolder(tmp_path))["teacher"]
    assert (original.source, original.window) == (recipe.model, tiny.NATIVE)


@pytest.mark.parametrize("term", ["relation", "hidden"])
def test_a_written_recipe_that_needs_the_same_shape_is_refused(assets, term):
    recipe = assets.recipe("run", f"stages.0.loss={{logit: 1, {term}: 1}}", teacher=str(teachers.larger(assets)))
    with pytest.raises(InputError, match=rf"stages\.0\.loss: `{term}` needs .* 3 granite layers of width 96"):
        make_plan(recipe, 1, CPU)


@pytest.mark.parametrize(
    ("keys", "target"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 8.0}, "max_position_embeddings": 32768}, 32768),
        ({"rope_scaling": {"type": "linear", "factor": 8.0}}, 32768),  # it states the unscaled length
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, 16384),
        ({"rope_scaling": {"type": "yarn", "factor": 10.0, "original_max_position_embeddings": 4096},
          "max_position_embeddings": 32768}, 32768),  # scaled further than it states, as our own exports are
        ({"rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 2048}}, 16384),
        ({"rope_theta": 1e6, "max_position_embeddings": 20000}, 20000),
        ({}, 4096),  # damaged, and not scaled
    ],
)  # fmt: skip
def test_a_repair_keeps_the_config_and_takes_its_length(tmp_path, keys, target):
    model = config_alone(tmp_path / "scaled", **keys)
    recipe = resolved(tmp_path, model, config_alone(tmp_path / "original"))
    spec = make_plan(recipe, 1, H100).spec
    assert spec.student_config == transformers.AutoConfig.from_pretrained(model)
    assert (spec.native_length, spec.target_length, spec.temperature) == (4096, target, 1)
    assert [stage.seq_len for stage in recipe.stages] == [2048, target]
    assert "relation" in terms(recipe.stages[1])
    assert model_target(str(model), recipe.teacher, None, False).target_length == target


@pytest.mark.parametrize(("factor", "target"), [(8.0, 8192), (4.0, 4096)])
def test_a_repair_counts_only_the_factor_that_was_added_to_a_scaled_original(tmp_path, factor, target):
    model = config_alone(tmp_path / "scaled", rope_scaling={"rope_type": "linear", "factor": factor})
    original = config_alone(tmp_path / "original", rope_scaling={"type": "linear", "factor": 4.0})
    assert resolved(tmp_path, model, original).rope.target_length == target


def test_a_larger_teacher_without_a_length_is_not_taken_for_the_original(assets, tmp_path):
    with pytest.raises(InputError, match=r"not its original\. To learn from it, give the length"):
        resolved(tmp_path, assets.model(), teachers.larger(assets))


@pytest.mark.parametrize(("window", "long_terms"), [(None, {"logit", "lm"}), (4096, {"lm"})])
def test_a_teacher_whose_window_hides_far_text_does_not_teach_it(tmp_path, window, long_terms):
    keys = {"model_type": "mistral", "num_hidden_layers": 3, "max_position_embeddings": 16384, "sliding_window": window}
    teacher = config_alone(tmp_path / "teacher", **keys)
    recipe = resolved(tmp_path, config_alone(tmp_path / "model"), teacher, "rope.target_length=16k")
    assert terms(recipe.stages[1]) == long_terms


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rope.target_length=512"], "To repair it at that length, give its original as the teacher"),
        (["rope={type: keep, target_length: 1024}"], "rope.target_length: 1,024 is not between"),
        (["rope={type: keep, factor: 16}"], "type keep adds no scaling"),
        (["rope.beta_fast=8"], "'beta_fast' belongs to type yarn, not keep"),
        (["rope.type=keep", "teacher="], "rope.type: keep repairs a model from its original"),
        (["teacher=./nowhere"], "^teacher: ./nowhere is not a folder"),
    ],
)
def test_a_repair_that_cannot_be_is_refused(assets, tmp_path, overrides, message):
    original = assets.model("roomy")
    with pytest.raises(InputError, match=message):
        resolved(tmp_path, teachers.scaled_and_trained(original, tmp_path / "scaled"), original, *overrides)


def test_extend_needs_a_length_or_a_teacher(assets):
    with pytest.raises(InputError, match=r"--to: give the length .* give --teacher"):
        ld.extend(assets.model())


def test_a_teacher_with_another_cap_on_its_logits_is_refused(assets):
    with pytest.raises(InputError, match=r"teacher: its final_logit_softcapping is 3\.0"):
        read_spec(assets.recipe("run", teacher=str(assets.model("gemma2"))))


def check_vocabulary(assets, teacher, model="llama"):
    recipe = assets.recipe("run", model=model, teacher=str(teacher))
    return check_shared_vocabulary(recipe, read_spec(recipe), hub.load_tokenizer(recipe.model))


def with_tokenizer_edited(source, folder, old, new):
    shutil.copytree(source, folder)
    for path in folder.glob("tokenizer*.json"):
        path.write_text(path.read_text().replace(old, new))
    return folder


def test_a_vocabulary_of_the_same_size_with_other_ids_is_refused(assets, tmp_path):
    teacher = shutil.copytree(assets.model(), tmp_path / "teacher")
    content = json.loads((teacher / "tokenizer.json").read_text())
    ids = content["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=r"differs in 2 of the model's 301 tokens .* 'a' in the model, and 'b' in"):
        actions.plan(assets.request(tmp_path / "run", teacher=teacher), None, 8, 80)


def test_padding_and_renamed_added_tokens_pass_but_a_missing_token_does_not(assets, tmp_path):
    assert check_vocabulary(assets, teachers.larger(assets)) == []
    renamed = with_tokenizer_edited(assets.model(), tmp_path / "renamed", "</s>", "<|end|>")
    (warning,) = check_vocabulary(assets, renamed)
    assert "id 1 is '</s>' in the model, and '<|end|>' in the teacher" in warning

    model = shutil.copytree(teachers.larger(assets), tmp_path / "model")
    tokenizer = hub.load_tokenizer(str(model))
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(model)
    with pytest.raises(InputError, match="id 301 is '<tool>' in the model, and no token in the teacher"):
        check_vocabulary(assets, assets.model(), model)


def test_without_a_tokenizer_the_sizes_must_be_equal(assets, tmp_path):
    bare = shutil.copytree(teachers.larger(assets), tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(InputError, match="320 rows and the model's 301"):
        check_vocabulary(assets, bare)


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_the_head_is_read_alone_whether_it_is_tied_or_not(assets, family):
    folder = str(assets.model(family))
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).get_output_embeddings().weight
    assert torch.equal(hub.load_head(folder, hub.read_config(folder)), expected)


def test_the_plan_counts_the_teachers_weights_and_work(tmp_path):
    def plan(teacher, *overrides):
        recipe = resolved(tmp_path, SHAPES / "llama3-8b", teacher and SHAPES / teacher, "rope.factor=4", *overrides)
        return make_plan(recipe, 8, H100)

    inside = ["parallel={teachers: 0, sequence: 8}", "memory={frozen: sharded, recompute: all}"]
    own, larger = plan(None, *inside), plan("llama3-70b", *inside)
    weights = 2 * larger.spec.teacher.parameters
    assert larger.student_bytes - own.student_bytes == pytest.approx(weights / 8, rel=0.05)
    assert larger.seconds > 2 * own.seconds
    assert plan("llama3-70b", "parallel.teachers=4").teacher_bytes > weights
    chosen = plan("llama3-70b")
    assert (chosen.fits, chosen.layout.teachers, chosen.memory.resident) == (True, 0, False)


def test_calibration_measures_training_against_the_teacher_and_the_scaling_against_the_model(assets, tmp_path):
    recipe = resolved(tmp_path, assets.model(), teachers.larger(assets), "rope={target_length: 128, temperature: 1}")
    plan = make_plan(recipe, 1, CPU)
    load = transformers.AutoModelForCausalLM.from_pretrained
    window = torch.randint(300, (1, 16), generator=torch.Generator().manual_seed(0))
    expected = teachers.plain_kl(load(recipe.model, config=plan.spec.student_config), load(recipe.teacher), window)
    probe = Probe(load(recipe.model), plan, load(recipe.teacher))
    assert probe.mean_logit_kl([window[0].numpy()]) == pytest.approx(expected, rel=1e-5)
    expected = teachers.plain_kl(load(recipe.model, config=plan.spec.student_config), load(recipe.model), window)
    assert probe.scaling_kl(window[0].numpy()) == pytest.approx(expected, rel=1e-3)


def test_the_teacher_writes_the_synthetic_text(assets, tmp_path, caplog):
    def text(teacher):
        keys = {"teacher": teacher, "rope": {"target_length": 512}, "stages": "auto", "auto": {"tokens": "2k"}}
        request = assets.request(tmp_path, model="roomy", **keys)
        recipe = resolve.resolve(request, RunFolder(tmp_path), torch.device("cpu"), CPU, 1)
        return Path(recipe.data.corpora["auto-text"].source[0]).read_text()

    caplog.set_level(logging.INFO)
    taught = text(teachers.larger(assets))
    assert "Calibrating" in caplog.text
    assert "Relation weights" not in caplog.text
    assert taught != text(None)  # in the same folder, so the files of one teacher are not taken for another's
