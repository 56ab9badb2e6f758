"""Writes `inseq-flan-t5-small.json` in the fixtures. Inseq needs transformers 4.53 to run it."""

import json
from importlib import metadata
from pathlib import Path

import inseq

SOURCE, ANSWER = "Translate English to German: The house is small.", "Das Haus ist klein."
FILE = Path(__file__).parents[1] / "fixtures" / "inseq-flan-t5-small.json"

model = inseq.load_model(
    "google/flan-t5-small", "saliency", model_kwargs={"attn_implementation": "eager"}
)
found = {"inseq": metadata.version("inseq"), "source": SOURCE, "answer": ANSWER}
for method, reduce in {
    "saliency": lambda x: x.norm(dim=-1),
    "input_x_gradient": lambda x: x.sum(dim=-1),
    "attention": lambda x: x.mean(dim=(2, 3)),
}.items():
    settings = {} if method == "attention" else {"attributed_fn": "logit"}
    (result,) = model.attribute(SOURCE, ANSWER, method, show_progress=False, **settings)
    # By target and then source token, without the target EOS.
    scores = reduce(result.source_attributions).T[:-1].tolist()
    found[method] = [[float(f"{score:.5g}") for score in row] for row in scores]
FILE.write_text(json.dumps(found) + "\n")
