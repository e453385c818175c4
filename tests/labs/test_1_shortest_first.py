"""Lab 1: admit the shortest job first. Change nanoserve/scheduler/scheduler.py."""

from tests import tiny

LENGTHS = [60, 3, 41, 5, 2, 33, 8, 52, 4, 6, 27, 3, 9, 45, 2, 7]


def test_mean_completion_step(folder, score):
    def run():
        llm, ends = tiny.engine(folder, max_num_seqs=2), []
        for i, length in enumerate(LENGTHS):
            llm.engine.add_request(str(i), tiny.prompt(8, i), tiny.greedy(length))
        while llm.engine.has_unfinished_requests():
            ends += [llm.stats().steps for output in llm.engine.step() if output.finished]
        assert len(ends) == len(LENGTHS)
        return sum(ends) / len(ends)

    score(run, "mean completion step", at_most=46)


def test_a_long_request_does_not_starve(folder):
    llm = tiny.engine(folder, max_num_seqs=1)
    llm.engine.add_request("first", [5], tiny.greedy(2))
    llm.engine.step()
    llm.engine.add_request("long", [6], tiny.greedy(100))
    for turn in range(150):  # whenever the row comes free, a shorter request is waiting
        llm.engine.add_request(str(turn), [7], tiny.greedy(2))
        if any(output.request_id == "long" for _ in range(2) for output in llm.engine.step()):
            return
    raise AssertionError("the long request had not started after 300 steps")


def test_the_answers_do_not_change_under_preemption(folder, solo):
    llm = tiny.engine(folder, max_num_seqs=6, num_kv_blocks=6)
    prompts = [tiny.prompt(14, i) for i in range(len(LENGTHS))]
    params = [tiny.greedy(length) for length in LENGTHS]
    assert tiny.tokens(llm, prompts, params) == list(map(solo, prompts, params))
    assert llm.stats().preemptions
    tiny.assert_idle(llm)
