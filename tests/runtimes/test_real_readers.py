"""llama.cpp and transformers 4 read a default export as transformers 5 does. `make test-runtimes` installs them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import linearard_dist as ld
from benchmarks.gguf import in_llama_cpp
from linearard_dist.models import hub
from tests.support import tiny

RUNTIMES = Path(os.environ.get("LINEARARD_RUNTIMES", "missing")).absolute()
pytestmark = pytest.mark.skipif(not RUNTIMES.is_dir(), reason="run `make test-runtimes`")

WITH_VERSION_4 = {"PYTHONPATH": str(RUNTIMES / "transformers4")}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the converter takes only tokenizers that it knows
NATIVE, TARGET = 64, 256
TOLERANCE = 2e-3  # of the perplexity
SHAPE = {
    "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 64,
    "num_key_value_heads": 1, "max_position_embeddings": NATIVE, "initializer_range": 0.15, "vocab_size": 49152,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None,
}  # fmt: skip
FAMILIES = {
    "llama": {},
    "llama with the wide ramp": {},
    "qwen2": {},
    "qwen3": {},
    "gemma3_text": {"num_hidden_layers": 6, "sliding_window": 32, "query_pre_attn_scalar": 64},
    "phi3": {"original_max_position_embeddings": NATIVE},
    "phi3 with longrope": {
        "original_max_position_embeddings": NATIVE // 2,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 32, "long_factor": [2.0] * 32},
    },
}
PERPLEXITY = """
import sys, torch, transformers
folder, text, length = sys.argv[1], open(sys.argv[2]).read(), int(sys.argv[3])
ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[:, :length]
logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits[0, length // 2 : -1]
print(transformers.__version__[0], torch.nn.functional.cross_entropy(logits, ids[0, length // 2 + 1 :]).exp().item())
"""


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    """It holds a default run, a text, and the run's model with its scaling taken out."""
    folder = tmp_path_factory.mktemp("family")
    (folder / "text.txt").write_text(" ".join(tiny.documents(10)))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(request.param.split()[0], **SHAPE | FAMILIES[request.param])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "base")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hub.local_folder(TOKENIZER, hub.AUXILIARY_FILES) / name, folder / "base")
    ramp = ["rope.high_freq_factor=128"] if "wide ramp" in request.param else []  # as calibration widens it at 8K
    ld.extend(folder / "base", "eval.enabled=false", *ramp, to="4x", tokens="2k", output=folder / "run")

    unscaled = shutil.copytree(folder / "run/model", folder / "unscaled")
    keys = json.loads((folder / "base/config.json").read_text())
    keys |= dict.fromkeys(keys.keys() & {"max_position_embeddings", "original_max_position_embeddings"}, TARGET)
    if "longrope" in request.param:
        del keys["rope_parameters"]
    (unscaled / "config.json").write_text(json.dumps(keys))
    return folder


def in_transformers(folder, model, major):
    path = WITH_VERSION_4 if major == 4 else {}
    command = [sys.executable, "-c", PERPLEXITY, folder / model, folder / "text.txt", str(TARGET)]
    version, perplexity = subprocess.check_output(command, env=os.environ | path, text=True).split()[-2:]
    assert int(version) == major
    return float(perplexity)


@pytest.fixture(scope="module")
def expected(folder):
    return pytest.approx(in_transformers(folder, "run/model", 5), rel=TOLERANCE)


def test_llama_cpp(folder, expected):
    def perplexity(model):
        gguf = folder / "model.gguf"
        converter = RUNTIMES / "converter/convert_hf_to_gguf.py"
        command = [sys.executable, converter, folder / model, "--outtype", "f32", "--outfile", gguf]
        subprocess.run(command, env=os.environ | WITH_VERSION_4, check=True)  # which the converter asks for
        return in_llama_cpp(RUNTIMES / "llama.cpp/bin/llama-perplexity", gguf, folder / "text.txt", TARGET, 1)

    assert perplexity("run/model") == expected
    assert perplexity("unscaled") != expected


def test_transformers_4(folder, expected):
    assert in_transformers(folder, "run/model", 4) == expected
    assert in_transformers(folder, "unscaled", 4) != expected
