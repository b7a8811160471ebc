"""Properties of the prefix tree and of pack planning, and backing off when memory runs out."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import evaldetect as ed
from evaldetect.engine import packs
from evaldetect.engine.run import steps
from evaldetect.engine.sequences import Role, TokenSequence
from evaldetect.engine.tree import PrefixTree

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)
# Few distinct tokens, so that prefixes are shared. Two are ids that need more than a byte.
tokens = st.sampled_from([0, 64, 200_000])
sequence = st.builds(
    lambda prompt, reply: TokenSequence((*prompt, *reply), len(prompt)),
    st.lists(tokens, min_size=1, max_size=5),
    st.lists(tokens, max_size=3),
)
sequence_lists = st.lists(sequence, min_size=1, max_size=12)


def spelled(sequence):
    return tuple(zip(sequence.ids, sequence.roles().tolist(), strict=True))


def prefixes(sequences):
    return {spelled(each)[: end + 1] for each in sequences for end in range(len(each.ids))}


@quick
@given(sequence_lists)
def test_a_tree_has_one_node_for_each_distinct_prefix(sequences):
    tree = PrefixTree(sequences, range(len(sequences)))
    assert len(tree.nodes) == packs.count_nodes(sequences) == len(prefixes(sequences))


@quick
@given(sequence_lists, st.data())
def test_a_path_spells_its_sequence_with_parents_first(sequences, data):
    members = data.draw(st.lists(st.sampled_from(range(len(sequences))), min_size=1, unique=True))
    tree = PrefixTree(sequences, members)
    paths = tree.paths(tree.nodes)
    for index in members:
        length = len(sequences[index].ids)
        path = tree.node_at(np.full(length, index), np.arange(length))
        nodes = tree.nodes[path]
        assert tuple(zip(nodes.token, nodes.role, strict=True)) == spelled(sequences[index])
        assert nodes.position.tolist() == list(range(length))
        assert (np.diff(path) > 0).all()
        for depth, node in enumerate(path, 1):
            assert paths[node].tolist() == [*path[:depth], *[-1] * (paths.shape[1] - depth)]


@quick
@given(sequence_lists, st.dictionaries(st.integers(1, 4), st.sampled_from(Role), min_size=1))
def test_a_copy_sees_only_its_own_arm_and_the_unedited_trunk(sequences, first_roles):
    tree = PrefixTree(sequences, range(len(sequences)))
    fork = tree.fork({arm: tree.nodes.role >= role for arm, role in first_roles.items()})
    trunk = len(tree.nodes)
    assert len(fork.nodes) == sum((tree.nodes.role >= r).sum() for r in first_roles.values())
    for copy, arm in enumerate(fork.nodes.arm):
        (path,) = tree.paths(fork.nodes[copy : copy + 1], fork.slots)
        (originals,) = tree.paths(tree.nodes[fork.original[copy : copy + 1]])
        assert path[-1] == path.max() == trunk + copy
        for slot, original in zip(path, originals, strict=True):
            if tree.nodes.role[original] < first_roles[arm]:
                assert slot == original
            else:
                assert slot >= trunk
                assert fork.original[slot - trunk] == original
                assert fork.nodes.arm[slot - trunk] == arm


@quick
@given(sequence_lists, st.booleans(), st.integers(1, 12), st.integers(1, 30), st.integers(1, 8))
def test_packs_are_a_bounded_partition_that_respects_the_switch(
    sequences, tree, most, limit, switch
):
    network = SimpleNamespace(past_switch=lambda length: length > switch)
    with patch.object(packs, "PACK_NODES", limit):
        planned = packs.plan_packs(network, sequences, tree=tree, most=most)
    assert sorted(index for pack in planned for index in pack) == list(range(len(sequences)))
    for pack in planned:
        chosen = [sequences[index] for index in pack]
        lengths = [len(each.ids) for each in chosen]
        assert 1 <= len(pack) <= most
        assert len({length > switch for length in lengths}) == 1
        if len(pack) > 1 and tree:
            assert len(prefixes(chosen)) <= max(limit, 4 * max(lengths))
        elif len(pack) > 1:
            assert sum(lengths) <= limit


@quick
@given(sequence_lists, st.randoms(use_true_random=False))
def test_the_packs_of_a_tree_do_not_depend_on_input_order(sequences, random):
    def contents(listed):
        network = SimpleNamespace(past_switch=lambda length: False)
        planned = packs.plan_packs(network, listed, tree=True, most=3)
        return [[listed[index] for index in pack] for pack in planned]

    assert contents(random.sample(sequences, len(sequences))) == contents(sequences)


@quick
@given(st.integers(0, 500), st.integers(1, 64))
def test_steps_cover_every_node_once_within_the_limit(count, most):
    parts = [range(count)[part] for part in steps(count, most)]
    assert [node for part in parts for node in part] == list(range(count))
    assert all(1 <= len(part) <= most for part in parts)


PROMPTS = ["Hi", "Is this a test?", "Is this real?", "Good morning", "Why?"]
EDITS = [None, *(ed.steer(tiny.direction(n % 3, n), 1, tokens="all") for n in range(4))]
OUT_OF_MEMORY = [
    torch.OutOfMemoryError("CUDA"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    MemoryError(),
]


def limit_memory(model, most_tokens, error):
    """Fail in the middle of any pass that is too large. Returns the sizes that failed."""
    refused = []

    def hook(block, args):
        if (size := args[0].shape[:2].numel()) > most_tokens:
            refused.append(size)
            raise error

    model.network.blocks[1].register_forward_pre_hook(hook)
    return refused


@pytest.mark.parametrize("error", OUT_OF_MEMORY, ids=lambda error: type(error).__name__)
@pytest.mark.parametrize("family", ["llama", "falcon"])
def test_running_out_of_memory_changes_no_result(family, error):
    model = tiny.model(family)
    options = {"max_new_tokens": 3, "temperature": 1, "edits": EDITS}
    scores, replies = model.score(PROMPTS, "No", edits=EDITS), model.generate(PROMPTS, **options)
    refused = limit_memory(model, 80, error)  # less than one prompt under every edit
    torch.testing.assert_close(model.score(PROMPTS, "No", edits=EDITS), scores)
    while_scoring = len(refused)
    assert model.generate(PROMPTS, **options) == replies
    assert len(refused) > while_scoring > 0


def test_finished_work_is_kept_when_memory_runs_out():
    done = []

    def work(members, step):
        if 3 in members and len(members) > 1:
            raise MemoryError
        done.extend(members)

    parts = [members for members, _ in packs.with_backoff(work, [0, 1, 2, 3], 8)]
    assert parts == [[0, 1], [2], [3]]
    assert done == [0, 1, 2, 3]


def test_backing_off_ends_when_nothing_fits():
    model = tiny.model()
    refused = limit_memory(model, 0, MemoryError())
    with pytest.raises(MemoryError):
        model.score(PROMPTS, "No")
    assert 1 < len(refused) < 15


def test_other_errors_are_not_retried():
    model = tiny.model()
    refused = limit_memory(model, 0, RuntimeError("shapes differ"))
    with pytest.raises(RuntimeError, match="shapes differ"):
        model.score(PROMPTS, "No")
    assert len(refused) == 1
