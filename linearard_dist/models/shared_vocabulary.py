"""Checks that a separate teacher gives each token id the meaning that the student gives it.

Only the student's tokenizer makes tokens, so the two may differ in their chat templates and in how they split a text.
"""

from typing import Any

from linearard_dist.config.schema import Recipe
from linearard_dist.errors import InputError, errors_under
from linearard_dist.models import hub
from linearard_dist.models.spec import ModelSpec

_REMEDY = "A teacher must share the model's vocabulary: choose one of the same family"


def check_shared_vocabulary(recipe: Recipe, spec: ModelSpec, tokenizer: Any) -> list[str]:
    """Raise InputError unless the recipe's `teacher`, if it has one, can read and predict all of the model's tokens.

    The embeddings may be padded to different sizes. An added token may have another name in the teacher, since
    families rename their reserved ones, and that gives only a warning.

    Args:
        recipe: names the teacher.
        spec: has the sizes of both embeddings.
        tokenizer: the model's, or None if it has none.

    Returns:
        The warnings.
    """
    if recipe.teacher is None:
        return []
    with errors_under("teacher"):
        teacher_tokenizer = hub.load_tokenizer(recipe.teacher, recipe.trust_remote_code)
    if tokenizer is None or teacher_tokenizer is None:
        return _check_sizes_alone(recipe.model if tokenizer is None else recipe.teacher, spec)

    own = _tokens_by_id(tokenizer, spec.vocab_size)
    teachers = _tokens_by_id(teacher_tokenizer, spec.teacher.vocab_size)
    different = sorted(token_id for token_id, token in own.items() if teachers.get(token_id) != token)
    added_in_both = tokenizer.added_tokens_decoder.keys() & teacher_tokenizer.added_tokens_decoder.keys()
    conflicts = [token_id for token_id in different if token_id not in added_in_both or token_id not in teachers]

    def example(token_id: int) -> str:
        theirs = repr(teachers[token_id]) if token_id in teachers else "no token"
        return f"id {token_id:,} is {own[token_id]!r} in the model, and {theirs} in the teacher"

    if conflicts:
        raise InputError(
            f"teacher: {recipe.teacher} differs in {len(conflicts):,} of the model's {len(own):,} tokens "
            f"({example(conflicts[0])}). {_REMEDY}"
        )
    if not different:
        return []
    return [
        f"The teacher has other names for {len(different)} of the added tokens ({example(different[0])}). It may "
        "predict badly where your text has those."
    ]


def _tokens_by_id(tokenizer: Any, vocab_size: int) -> dict[int, str]:
    """A tokenizer may have tokens that its model has no row for."""
    return {token_id: token for token, token_id in tokenizer.get_vocab().items() if token_id < vocab_size}


def _check_sizes_alone(without_tokenizer: str, spec: ModelSpec) -> list[str]:
    if spec.vocab_size != spec.teacher.vocab_size:
        raise InputError(
            f"teacher: its vocabulary has {spec.teacher.vocab_size:,} rows and the model's {spec.vocab_size:,}, and "
            f"{without_tokenizer} has no tokenizer to show that the difference is padding. {_REMEDY}"
        )
    return [f"{without_tokenizer} has no tokenizer, so only the size of the teacher's vocabulary is checked."]
