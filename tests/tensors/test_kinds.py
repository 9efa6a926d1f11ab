"""What every kind of node owes, and what reading the rearranged ones costs."""

import json

import pytest
import torch

from ckptcore.crosscheck.nodes import MEANINGS, Loaded, work_out
from ckptcore.tensors.assembly import assemble, concatenate
from ckptcore.tensors.boxes import Box
from ckptcore.tensors.compute import cast, weighted_sum
from ckptcore.tensors.dtypes import BF16, F32
from ckptcore.tensors.node import Fill, Node, View
from ckptcore.tensors.stored import Leaf, Leaves
from ckptcore.tensors.views import Replicated
from ckptcore.workspace import plan_codec
from tests.support.tensors import assert_same, bytes_read, exported, save_dcp, weights


def kinds(base=Node):
    return {name for sub in base.__subclasses__() for name in (sub.__name__, *kinds(sub))}


def test_every_kind_has_a_meaning_in_torch_and_a_place_in_the_plan():
    leaves = kinds(Leaf) | kinds(Leaves)  # torch's own loaders stand in for these
    concrete = kinds() - {View.__name__, Leaf.__name__, Leaves.__name__, "_OfWeight"}
    assert concrete - leaves == {kind.__name__ for kind in MEANINGS}
    assert concrete - {Loaded.__name__, Replicated.__name__, "Deferred"} == set(plan_codec._NODES)


def test_a_sum_inside_a_concatenation_is_rounded_once():
    a, b, c = weights(dtype=torch.bfloat16).values()
    x, y, z = (Loaded(BF16, (6, 4), tensor.clone) for tensor in (a, b, c))
    fused = concatenate([weighted_sum([(1, x), (1, y)]), z, Fill(BF16, (1, 4))])
    want = torch.cat([a.float() + b.float(), c.float(), torch.zeros(1, 4)])
    assert not torch.equal(want, want.bfloat16().float())
    assert torch.equal(work_out(cast(fused, F32)), want)


def test_a_slice_of_stacked_axes_is_found_without_trying_the_other_tiles(monkeypatch):
    whole = torch.arange(30.0 * 40 * 2).reshape(30, 40, 2)
    tiles = [
        ((layer, expert, 0), Loaded(F32, (1, 1, 2), whole[layer, expert][None, None].clone))
        for layer in range(30)
        for expert in range(40)
    ]
    node, tried, overlap = assemble((30, 40, 2), tiles), [], Box.overlap
    assert torch.equal(work_out(node), whole)
    monkeypatch.setattr(Box, "overlap", lambda *pair: tried.append(1) or overlap(*pair))
    assert torch.equal(work_out(node.crop(Box((7, 9, 0), (1, 1, 2)))), whole[7:8, 9:10])
    assert len(tried) == 2


@pytest.mark.parametrize("options", [(), ("--memory", "8MB"), ("--dtype", "bf16")])
@pytest.mark.parametrize("shape", [(4000, 2048), (100, 80_000), (3, 1500, 1800)])
def test_a_transposed_tensor_is_read_at_most_three_times(convert, tmp_path, out, shape, options):
    """From the source, from the temporary file, and to verify."""
    tensor = weights(count=1, shape=shape)["layer0.weight"].mT
    torch.save({"w": tensor}, tmp_path / "a.pt")
    convert(save_dcp(weights(), tmp_path / "small"), dest=tmp_path / "warm-up")
    before = bytes_read()
    convert(tmp_path / "a.pt", *options)
    assert bytes_read() - before < (3.01 if "--memory" in options else 2.01) * tensor.nbytes
    assert_same(exported(out), {"w": tensor.bfloat16() if "bf16" in options else tensor})


def test_zeros_survive_the_plan():
    node = Fill(BF16, (2, 3))
    assert plan_codec.load_node(json.loads(json.dumps(node.encode()))) == node
