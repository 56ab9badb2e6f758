"""A GPU waits at each transfer to the host, so their number must not grow with a batch's rows."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

import mechattr as ma
from tests import tiny

TO_THE_HOST = {"cpu", "item", "tolist", "numpy", "equal", "nonzero"}
TO_THE_HOST |= {"__bool__", "__float__", "__int__", "__index__"}


class Transfers(TorchFunctionMode):
    """Whatever is computed from the weights counts as being on the device, until it is fetched."""

    def __init__(self, model):
        super().__init__()
        self.count = 0
        self.on_device = WeakIdKeyDictionary(dict.fromkeys(model.weights))

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if not any(x in self.on_device for x in given):
            return result
        if name in TO_THE_HOST:
            self.count += 1
            return result.clone() if name == "cpu" else result
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor):
                self.on_device[x] = None
        return result


def pairs(model, count):
    prompts = [[10 + row, *range(30, 36)] for row in range(count)]
    return [model.example(ids, [7], foil=[8], counterfactual=ids[::-1]) for ids in prompts]


def soft(routing):
    def work(model, examples):
        metric = ma.PiSoftNS(grid=(0.3, 0.7), draws=len(examples), routing=routing)
        metric(model, ma.Random()(model, examples[0].without_foil()))

    return work


def attributed(method):
    return lambda model, examples: ma.attribute(model, method, examples)


WORK = {
    "score": lambda model, examples: model.score(examples),
    "read": lambda model, examples: model.read(examples, "z"),
    "gradients": lambda model, examples: model.gradients(examples, "z"),
    "generate": lambda model, examples: model.generate(examples, 3),
    "sample": lambda model, examples: model.generate(examples, 3, temperature=1),
    "Input x Gradient": attributed(ma.InputXGradient()),
    "IG": attributed(ma.IntegratedGradients(steps=2)),
    "Grad-ELLM": attributed(ma.GradELLM()),
    "Grad-ELLM, recommended": attributed(ma.GradELLM.recommended()),
    "attention": attributed(ma.Attention()),
    "rollout": attributed(ma.Rollout()),
    "π-Soft": soft(ma.dynamic),
    "π-Soft, fixed": soft(ma.fixed),
    "Deletion": lambda model, examples: ma.evaluate(
        model, ma.attribute(model, ma.Random(), examples), [ma.Deletion(follow="readout")]
    ),
    "patching": lambda model, examples: ma.activation_patching(model, examples, ma.Site("z", 2)),
    "attribution patching": lambda model, examples: ma.attribution_patching(model, examples, "z"),
    "EAP-IG": lambda model, examples: ma.EAPIG(steps=2)(model, examples),
}


@pytest.mark.filterwarnings("ignore:.*completeness gap")
@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_transfers_do_not_grow_with_the_rows_of_a_batch(work):
    model, counts = ma.Model(tiny.model("llama").hooked, batch_size=512), []
    for rows in (3, 3, 9):  # The first call also tries the shortcuts.
        examples = pairs(model, rows)
        with Transfers(model) as transfers:
            work(model, examples)
        counts.append(transfers.count)
    assert counts[1] == counts[2] > 0


def test_a_transfer_for_each_row_is_seen(llama):
    with Transfers(llama) as transfers:
        rows = llama.adapter.embedding[:5] * 2
        assert [float(row.sum()) for row in rows] == [float(row.sum()) for row in rows.cpu()]
    assert transfers.count == 6
