"""One hash for all samples of a recipe. It runs on every release, so it imports none."""

import hashlib
import itertools

import numpy as np


def hash_samples(recipe, sampler):
    digest, indices = hashlib.sha256(), itertools.count()
    for part in (part for stage in recipe.stages for _ in range(stage.steps) for part in stage.parts):
        for index, skipped in itertools.product(itertools.islice(indices, part.batch), (False, True)):
            sample = sampler.sample(index, part, skipped)
            for array, dtype in ((sample.tokens, "<i8"), (sample.positions, "<i8"), (sample.weights, "<f4")):
                digest.update(array.astype(dtype).tobytes())
    return digest.hexdigest()


def built_in_hash(recipe, sampler_class, vocabulary_class):
    """A built-in recipe's samples, on a stream of numbers in place of its text."""
    vocabulary = vocabulary_class(49152, 7, (tuple(range(10, 20)), tuple(range(30, 56))))
    return hash_samples(recipe, sampler_class(recipe, np.arange(recipe.tokens) % 49139, vocabulary, 32768))
