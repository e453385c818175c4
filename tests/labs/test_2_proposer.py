"""Lab 2: a better proposer. Change nanoserve/scheduler/ngram.py."""

import random

from nanoserve.options.engine_config import SpeculativeConfig
from nanoserve.runner.sampler import Sampled
from nanoserve.scheduler.ngram import NgramProposer
from tests import tiny


def habits(seed):
    """Each of 40 words has a favourite successor, and takes it four times in five."""
    rng, words = random.Random(seed), range(10, 50)
    order = rng.sample(words, len(words))
    favourite, text = dict(zip(order, order[1:] + order[:1])), [10]
    while len(text) < 500:
        text.append(favourite[text[-1]] if rng.random() < 0.8 else rng.choice(words))
    return text


def edit(seed):
    """250 words without any habits, and then a copy in which one in 25 has changed."""
    rng = random.Random(seed)
    text = [rng.randrange(10, 30) for _ in range(250)]
    return text + [rng.randrange(10, 30) if rng.random() < 0.04 else word for word in text]


def accepted_drafts(folder, text):
    """The engine is real, but its model recites `text`, so no rounding can move the score."""
    llm = tiny.engine(folder, speculative_config={"num_speculative_tokens": 4})

    def recite(batch):
        return Sampled([text[p + 1] for p in batch.positions[batch.logits_indices].tolist()], {})

    llm.engine.worker.runner.run = recite
    assert tiny.tokens(llm, [text[:250]], tiny.greedy(250)) == [text[250:]]
    return llm.stats().accepted_draft_tokens


def test_accepted_drafts(folder, score):
    texts = [make(seed) for make in (habits, edit) for seed in range(4)]
    score(lambda: sum(accepted_drafts(folder, t) for t in texts), "accepted drafts", at_least=1330)


def test_a_step_does_not_reread_the_context():
    reads = []

    class Watched(list):
        def __getitem__(self, index):
            found = super().__getitem__(index)
            reads.append(len(found) if isinstance(index, slice) else 1)
            return found

        def __iter__(self):
            reads.append(len(self))
            return super().__iter__()

    proposer, context = NgramProposer(SpeculativeConfig()), Watched(habits(0) * 10)
    proposer.propose(context)
    context.append(10)
    reads.clear()
    proposer.propose(context)
    assert sum(reads) < 500, "of 5,000 tokens"
