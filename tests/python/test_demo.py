"""The demo, for a few steps."""

import re
from itertools import islice

import pytest
import torch
from examples import demo
from examples.model import MIXERS
from harness import accuracy
from harness.paths import DEFAULT_PATHS

import headwater as hw
from headwater import reference

pytestmark = pytest.mark.paths(*DEFAULT_PATHS)

# The model computes in fp32 on the CPU, and in bf16 on a GPU.
LIMITS = {"cpu": accuracy.FP32, "cuda": accuracy.ORDINARY}

each_mixer = pytest.mark.parametrize(
    "mixer", ["hybrid", "kda", "gated_delta", "dplr", "rwkv7", "mesa", "attention"]
)


@pytest.fixture
def text(device, monkeypatch):
    monkeypatch.setattr(demo, "BATCH", 4)
    monkeypatch.setattr(demo, "CONTEXT", 70)
    return demo.as_tensor(demo.read_text(None), device)


@each_mixer
def test_the_loss_falls_and_follows_the_definition(mixer, text, device):
    ours = list(demo.train(demo.new_model(mixer, hw, device), text, 30))
    expected = list(islice(demo.train(demo.new_model(mixer, reference, device), text, 30), 5))
    assert ours[:5] == pytest.approx(expected, rel=LIMITS[device].output)
    assert ours[-1] < 0.6 * ours[0]


@each_mixer
def test_every_parameter_learns(mixer, text, device):
    model = demo.new_model(mixer, hw, device)
    demo.bits_per_byte(model, next(demo.batches(text))).backward()
    assert [name for name, x in model.named_parameters() if x.grad is None or not x.grad.any()] == []


@each_mixer
@pytest.mark.paths("cpu-auto")
@torch.no_grad()
def test_decoding_gives_the_logits_of_one_long_call(mixer, text, device):
    """The attention layer's cache has to grow twice, and the text outruns its window."""
    model, tokens = demo.new_model(mixer, hw, device), text[None, :150].long()
    pieces, memories = [], None
    for piece in tokens.split([70, 1, 1, 60] + [1] * 18, dim=1):
        logits, memories = model(piece, memories)
        pieces.append(logits)
    assert accuracy.relative_error(torch.cat(pieces, dim=1), model(tokens)[0]) < accuracy.FP32.output


def record_lengths(name, monkeypatch):
    """Returns a set that collects the time axis of each later call of an op."""
    op, lengths = getattr(hw, name), set()
    monkeypatch.setattr(
        hw, name, lambda q, *args, **options: lengths.add(q.shape[1]) or op(q, *args, **options)
    )
    return lengths


@pytest.mark.usefixtures("text")
def test_the_default_model_has_kda_and_attention(device, monkeypatch):
    kda, attention = record_lengths("kda", monkeypatch), record_lengths("attention", monkeypatch)
    demo.main(["--steps=1", "--prompt=the", "--generate=2", f"--device={device}"])
    assert kda == attention == {demo.CONTEXT, 3, 1}


@each_mixer
@pytest.mark.usefixtures("text")
def test_learns_a_named_file_and_continues_a_prompt(mixer, device, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "COMPARED_STEPS", 1)
    lengths = {name: record_lengths(name, monkeypatch) for name in MIXERS[mixer]}
    path = tmp_path / "river.txt"
    path.write_text("the river runs to the sea. " * 200)
    options = ["--steps=50", "--prompt=the river", "--generate=17", f"--mixer={mixer}", f"--device={device}"]
    demo.main([str(path), *options])
    assert lengths == {name: {demo.CONTEXT, len("the river"), 1} for name in lengths}
    out = capsys.readouterr().out
    before, after = map(float, re.search(r"([\d.]+) -> ([\d.]+) bits", out).groups())
    assert after < 1 < before
    assert out.endswith("the river runs to the sea.\n")


@pytest.mark.parametrize(("content", "message"), [(None, "cannot read"), (b"short", "has 5 bytes")])
def test_an_unusable_file_is_refused(content, message, tmp_path):
    path = tmp_path / "text"
    if content:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        demo.main([str(path)])
