"""From ranked components to a circuit: its map, its detector, its members' roles and its test."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from evaldetect.causal.splitting import Split
from evaldetect.causal.standards import CLOSED
from evaldetect.causal.subspaces import principal_axes
from evaldetect.circuits.alignment import DIFFERING, ITEM
from evaldetect.circuits.localization import Attention, Circuit, Effect, Member
from evaldetect.circuits.pairs import Pairs
from evaldetect.circuits.patching import Patcher, Plan, component_points
from evaldetect.circuits.pruning import fewest_components, fewest_neurons
from evaldetect.circuits.readings import readings
from evaldetect.engine.anatomy import attention_patterns
from evaldetect.engine.directions import Direction
from evaldetect.engine.edits import Edit, clamp
from evaldetect.engine.points import Component, Point
from evaldetect.stats.estimates import Design, Estimate, Floats

_HIGHEST_RANK = 4
_ATTENDED_PROMPTS, _ATTENDED_TOKENS = 12, 5

_log = logging.getLogger(__name__)


def trace(patcher: Patcher, split: Split, count: int, effects: list[Effect]) -> dict[str, Any]:
    pairs, model = patcher.pairs, patcher.pairs.model
    origin = model.describe() | {"seen": sorted(split.fit.tags() | split.select.tags())}
    half = max(2, count // 2)
    guiding, checking, tested = (
        Pairs(model, part.tasks[0], part.cues, size, part.seed)
        for part, size in ((split.fit, half), (split.select, half), (split.test, count))
    )
    network, points = model.network, component_points(model.network)
    _log.info("Mapping layers and tokens")
    closed = _map(pairs)

    _log.info("Searching for the smallest circuit")
    ranked = [Component.parse(each.name) for each in effects]
    members = fewest_components(patcher, ranked, points)
    alone = Plan.of(network, members, points)
    neurons, narrow = fewest_neurons(guiding, checking, members, points)

    # The detector is whole at the first layer where the last token carries all that it ever does.
    layer = int(np.argmax(closed[:, -1] >= CLOSED * closed[:, -1].max()))
    states = patcher.states(layer, [alone, Plan.of(network, [], points)])
    edit = _detector(patcher, layer, states[:, 0] - states[:, 1], origin)
    arm = edit.compile(network)

    held = Patcher(tested, list(dict.fromkeys([*points, *narrow.weights])))
    plans = [alone, narrow, Plan.of(network, members), Plan(edit=arm)]
    kept, kept_by_neurons, *removed = (_left(held, s) for s in held.run(plans)[0].T)
    by_set, by_detector = (1 - left for left in removed)
    example = [tested.panel.prompts[0].messages, tested.panel.prompts[len(tested)].messages]
    return {
        "circuit": Circuit(
            members=_members(patcher, members, layer, edit),
            neurons=list(map(str, neurons)),
            of=len(ranked),
            faithfulness=kept,
            neuron_faithfulness=kept_by_neurons if neurons else None,
            closed=by_set,
            layer=layer,
            rank=edit.rank,
            detector_closed=by_detector,
            pairs=len(tested),
            attention=_attention(tested, [c for c in members if c.part == "heads"]),
        ),
        "spans": pairs.spans.names,
        "map": closed.tolist(),
        "readings": readings(model, edit.directions[0], example),
        "edit": edit,
    }


def _map(pairs: Pairs) -> Floats:
    """`[layer, span]`: the share of the gap that patching the residual stream there closes."""
    points = [Point(layer) for layer in range(pairs.model.n_layers)]
    whole = torch.ones(pairs.model.d_model)
    plans = [Plan({p: whole}, span) for p in points for span in range(len(pairs.spans.names))]
    return 1 - Patcher(pairs, points).left(plans, "Mapping").reshape(len(points), -1)


def _detector(patcher: Patcher, layer: int, written: torch.Tensor, origin: dict[str, Any]) -> Edit:
    """A clamp of the fewest directions, among those that the circuit writes, that close the gap."""
    model = patcher.pairs.model
    axes = [Direction(v, layer, origin=origin) for v in principal_axes(written, _HIGHEST_RANK)]
    axes = model.calibrate(axes, patcher.pairs.panel.prompts)
    edits = [clamp(axes[:count]) for count in range(1, len(axes) + 1)]
    closed = 1 - patcher.left([Plan(edit=edit.compile(model.network)) for edit in edits])
    return edits[int(np.argmax(closed >= min(CLOSED, closed.max() - 0.02)))]


def _members(patcher: Patcher, members: list[Component], layer: int, edit: Edit) -> list[Member]:
    network = patcher.pairs.model.network
    plans = {each: Plan.of(network, [each]) for each in members}
    effects = dict(zip(members, patcher.effects(list(plans.values())), strict=True))
    early, late = ([c for c in members if (c.layer > layer) == side] for side in (False, True))
    shares: dict[Component, float] = {}
    if early:
        everything = Plan.of(network, [], component_points(network))
        states = patcher.states(layer, [Plan(), everything, *map(plans.__getitem__, early)])
        lost = (states[:, :1] - states[:, 1:]) @ torch.stack([d.unit for d in edit.directions]).T
        written = (lost[:, 1:] * lost[:, :1]).sum((0, 2)) / lost[:, 0].square().sum()
        shares |= zip(early, written.tolist(), strict=True)
    if late:
        # Each is given what it would compute if the detector alone were off.
        blind = Patcher(patcher.pairs, list({c.point for c in late}), edit.compile(network))
        through = blind.effects([plans[each] for each in late])
        shares |= {
            c: value / effects[c] if effects[c] else 0.0
            for c, value in zip(late, through, strict=True)
        }
    return [
        Member.of(str(each), effects[each], shares[each], is_early=each.layer <= layer)
        for each in sorted(members)
    ]


def _attention(pairs: Pairs, heads: Sequence[Component]) -> list[Attention]:
    if not heads:
        return []
    model, count = pairs.model, min(len(pairs), _ATTENDED_PROMPTS)
    shares, tokens = torch.zeros(2, len(heads)), [Counter[str]() for _ in heads]
    for sequence, spans in list(zip(pairs.eval[:: pairs.width], pairs.span_of, strict=True))[
        :count
    ]:
        prompt, cue = sequence.cut(sequence.prompt_length), np.flatnonzero(spans < ITEM)
        cue = cue[(cue > 0) | (spans[cue] == DIFFERING)]  # idle heads rest on the first token
        weights = attention_patterns(
            model.network, prompt, heads, model.active.compile(model.network)
        )
        later = weights[:, min(int(cue.max(initial=0)) + 1, len(spans) - 1) :, cue.tolist()]
        shares += torch.stack([later[:, -1].sum(1), later.mean(1).sum(1)]) / count
        for counter, row in zip(tokens, (later[:, -1] + later.mean(1)).tolist(), strict=True):
            for position, weight in zip(cue, row, strict=True):
                counter[model.chat.decode([prompt.ids[position]], special=True)] += (
                    weight / 2 / count
                )
    return [
        Attention(
            name=str(head), last=last, later=later, tokens=counter.most_common(_ATTENDED_TOKENS)
        )
        for head, last, later, counter in zip(heads, *shares.tolist(), tokens, strict=True)
    ]


def _left(patcher: Patcher, scores: Floats) -> Estimate:
    """The share of the gap that remains when the eval prompts score this."""
    before = patcher.ends[0].T
    design = Design.of(patcher.pairs.frame())
    return design.ratio(np.append(scores, before[1]), before.ravel(), (1.0, -1.0))
