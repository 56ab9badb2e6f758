import functools

from tests import tiny

QUESTION = "Name a fruit."
DOCUMENTS = {"sky": "The sky is blue. A cat is up.", "snow": "Snow is cold. A dog is down."}
ANSWER = "The sky is blue and the snow is cold."


@functools.cache
def roomy(family):
    """The plain model and ours, with a context that holds a few documents."""
    weights = tiny.plain(family, max_position_embeddings=256)
    return weights, tiny.wrap(weights, family)
