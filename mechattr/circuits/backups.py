"""A circuit's heads as the players of a game, to find those that stand in for each other."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.circuits.circuit import Circuit
from mechattr.circuits.faithfulness import each_circuit
from mechattr.circuits.pairs import aligned_pairs, wiring_of
from mechattr.circuits.paths import sources_at
from mechattr.core.site import Sites, as_sites
from mechattr.core.sweeps import totals
from mechattr.games.game import Game
from mechattr.runtime.model import Examples, Model
from mechattr.support.errors import MechattrError


def circuit_game(
    model: Model, circuit: Circuit, examples: Examples, heads: Sites | None = None
) -> Game:
    """The circuit's mean score when only some of its heads are present, for `ma.ProxySPEX`.

    An absent head loses its edges, so it sends its counterfactual output. Two heads that stand in
    for each other have a negative interaction, which no score of one edge can show. `heads` narrows
    the players, and the others always stay. Players are named "layer.head".
    """
    graph = wiring_of(model).graph
    if not isinstance(circuit, Circuit):
        raise MechattrError("Give the model, a circuit from scores.top(n), and then the examples.")
    circuit.graph.require_same(graph)
    listed = aligned_pairs(model, examples)
    players = [sources_at(model, graph, head)[0] for head in circuit.heads]
    if heads is not None:
        wanted = {source for site in as_sites(heads) for source in sources_at(model, graph, site)}
        players = [player for player in players if player in wanted]
    if not players:
        raise MechattrError("The circuit has no such heads. Keep more edges, or see circuit.heads.")
    kept = circuit.mask.detach().cpu()

    def values(masks: Bool[Tensor, "batch player"]) -> Float[Tensor, "batch"]:
        is_present = torch.ones(len(masks), len(graph.sources), dtype=torch.bool)
        is_present[:, players] = masks

        def edges(variants: Tensor) -> Tensor:
            return kept.masked_fill(~is_present[variants][:, graph.ends[:, 0]], 0)

        waiting = (totals(e, each_circuit(model, graph, e, edges, len(masks))) for e in listed)
        return torch.stack(list(model.run_each(waiting))).cpu().double().mean(dim=0)

    names = (graph.sources[player].removeprefix("a").replace("h", "") for player in players)
    return Game(values, list(names))
