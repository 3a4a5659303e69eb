"""Small data files, and runs that have cached their tokens without training."""

import copy
import json

from linearard_dist.config.data import ReadOptions
from linearard_dist.config.reader import validate
from linearard_dist.config.schema import Recipe
from linearard_dist.data.held_out import NO_TRAINING, HeldOut, tokenize_held_out
from linearard_dist.data.sources import read_documents
from linearard_dist.data.tokenization import DocumentTokenizer
from linearard_dist.runs import token_cache, token_preparation
from linearard_dist.runs.folder import RunFolder
from tests.support import tiny

VOCAB = 10**7  # so that a token id can say where in a corpus it stands
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def numbered(path, documents, length, first=0):
    """Token ids that count up through the file."""
    starts = range(first, first + documents * length, length)
    return jsonl(path, [{"input_ids": list(range(start, start + length))} for start in starts])


def read_held_out(source, tokenizer, wanted=10**6):
    """The start of a file, as an evaluation reads it."""
    documents = read_documents([str(source)], ReadOptions(), "train")
    encoder = DocumentTokenizer(tokenizer, len(tokenizer))
    return HeldOut.of(*tokenize_held_out("test", documents, encoder, wanted, NO_TRAINING))


def chat(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]


def chats(path, count):
    return jsonl(path, [{"messages": chat(f"question {n}?", f"answer {n}.")} for n in range(count)])


def chat_tokenizer(template=CHATML):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def stage(seq_len, steps, **keys):
    return {"seq_len": seq_len, "steps": steps, "lr": 1, **keys}


def recipe_of(output, data, *stages, **keys):
    tree = {"model": "none", "output": str(output), "rope": {"factor": 4}, "data": data, "stages": list(stages)}
    return validate(Recipe, tree | keys)


def start(recipe, tokenizer=None, held_out=0, vocab=VOCAB, crash=False):
    """What rank 0 does at a start, and a step's progress. With `crash`, it dies before it has saved the text."""
    run = RunFolder(recipe.output)
    cache = token_preparation.prepare(run, recipe, tokenizer, vocab, held_out)
    run.create()
    run.record_start(recipe, cache.fingerprint, "", "float32")
    if not crash:
        cache.save(run)
        (run.path / "metrics.jsonl").write_text('{"step": 1}\n')
    return run


def samples_of(recipe, tokenizer=None, **options):
    sampler = token_cache.load_sampler(start(recipe, tokenizer, **options), recipe, 256)
    parts = [
        p for stage in recipe.stages for _ in range(stage.steps) for p in stage.batch_specs for _ in range(p.batch)
    ]
    return [sampler.sample(index, batch_spec, False) for index, batch_spec in enumerate(parts)]


def tokens_of(samples):
    return [sample.tokens.tolist() for sample in samples]
