"""The model card of an export."""

from pathlib import Path

from linearard_dist.config.schema import Recipe
from linearard_dist.models.spec import ModelSpec


def write_card(folder: Path, recipe: Recipe, spec: ModelSpec, step: int) -> None:
    from_hub = not Path(recipe.model).is_dir()
    card = _CARD.format(
        base_line=f"base_model: {recipe.model}\n" if from_hub else "",
        base=recipe.model if from_hub else Path(recipe.model).name,
        recipe=recipe,
        spec=spec,
        step=step,
        usage=_ADAPTER_USAGE if (folder / "adapter_config.json").exists() else _MODEL_USAGE,
    )
    (folder / "README.md").write_text(card, encoding="utf-8")


_CARD = """---
{base_line}library_name: transformers
tags: [linearard, long-context]
---
# {base}, extended to {spec.target_length:,} tokens

RoPE is scaled from {spec.native_length:,} tokens with `{recipe.rope.type}` ×{recipe.rope.factor:g}. The model was \
then trained with linearard_dist (`{recipe.tune.method}`) to step {step} of a recipe of {recipe.steps} steps and \
{recipe.tokens:,} tokens. The base model's licence applies.

```python
{usage}
```

The scaling is in `config.json`: do not add it again when serving. In vLLM, pass \
`--max-model-len {spec.target_length}`. Check retrieval at full length with `linearard eval` before relying on it.
"""
_MODEL_USAGE = "model = transformers.AutoModelForCausalLM.from_pretrained(this_folder)"
_ADAPTER_USAGE = """config = transformers.AutoConfig.from_pretrained(this_folder)  # holds the scaling
base = transformers.AutoModelForCausalLM.from_pretrained(base_model, config=config)
model = peft.PeftModel.from_pretrained(base, this_folder)"""
