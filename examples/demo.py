"""Train a small byte-level language model on a text file, then generate from it one byte at a time."""

import argparse
import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from tqdm import tqdm

import headwater as hw
from headwater import reference

from .model import MIXERS, LanguageModel

BATCH = 16
CONTEXT = 128
LEARNING_RATE = 6e-3
WARM_UP_STEPS = 10
COMPARED_STEPS = 5
HELD_OUT_SHARE = 0.05
MIN_BYTES = math.ceil((CONTEXT + 1) / HELD_OUT_SHARE)


def read_text(path: Path | None) -> bytes:
    """The file, or else the English help text that comes with Python, less the topics that repeat others."""
    if path is None:
        paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
        return "\n\n".join(dict.fromkeys(paragraphs)).encode()
    try:
        text = path.read_bytes()
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from None
    if len(text) < MIN_BYTES:
        raise SystemExit(f"{path} has {len(text)} bytes; the demo needs at least {MIN_BYTES}")
    return text


def new_model(mixer: str, library: ModuleType, device: str) -> LanguageModel:
    torch.manual_seed(0)
    return LanguageModel(mixer, library).to(device)


def batches(text: Tensor) -> Iterator[Tensor]:
    """Random windows of the text, the same ones every time."""
    windows = text.unfold(0, CONTEXT + 1, 1)
    generator = torch.Generator().manual_seed(0)
    while True:
        yield windows[torch.randint(len(windows), (BATCH,), generator=generator)].long()


def bits_per_byte(model: LanguageModel, batch: Tensor) -> Tensor:
    logits, _ = model(batch[:, :-1])
    return cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()) / math.log(2)


def train(model: LanguageModel, text: Tensor, steps: int) -> Iterator[float]:
    """Take one step for each loss that is asked for."""
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    for step, batch in enumerate(islice(batches(text), steps)):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / WARM_UP_STEPS, 1 - step / steps)
        loss = bits_per_byte(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


@torch.no_grad()
def evaluate(model: LanguageModel, text: Tensor) -> float:
    return torch.stack([bits_per_byte(model, batch) for batch in islice(batches(text), 8)]).mean().item()


@torch.no_grad()
def generate(model: LanguageModel, prompt: Tensor, count: int, temperature: float = 0.6) -> bytes:
    """Read the prompt in one call. Every later call has one token, so it runs the decode kernels."""
    tokens, memories, generated = prompt[None].long(), None, bytearray()
    for _ in range(count):
        logits, memories = model(tokens, memories)
        tokens = torch.multinomial((logits[:, -1] / temperature).softmax(-1), 1)
        generated.append(int(tokens))
    return bytes(generated)


def as_tensor(text: bytes, device: str) -> Tensor:
    return torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    has_gpu = hw.runtime.built_with_cuda() and torch.cuda.is_available()
    parser = argparse.ArgumentParser("python -m examples.demo", description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's own help text")
    parser.add_argument(
        "--mixer", choices=MIXERS, default="hybrid", help="default: a hybrid of KDA and attention"
    )
    parser.add_argument("--steps", type=int, default=600, help="default: %(default)s")
    parser.add_argument("--prompt", help="default: the start of the text")
    parser.add_argument("--generate", type=int, default=400, metavar="BYTES", help="default: %(default)s")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if has_gpu else "cpu")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error(f"--steps is {args.steps}; expected at least 1")
    if args.device == "cuda" and not has_gpu:
        parser.error("--device cuda needs a GPU, and a build with CUDA")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    text = read_text(args.text)
    held_out_bytes = int(HELD_OUT_SHARE * len(text))
    training, held_out = as_tensor(text, args.device).split([len(text) - held_out_bytes, held_out_bytes])

    model = new_model(args.mixer, hw, args.device)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    source = args.text or "Python's help text"
    setting = f"{args.mixer}, {args.device}"
    print(f"Training {parameters:,} parameters on {len(text):,} bytes of {source} ({setting}).")
    before = evaluate(model, held_out)
    losses = []
    for loss in (bar := tqdm(train(model, training, args.steps), total=args.steps, unit="step")):
        losses.append(loss)
        bar.set_postfix_str(f"{loss:.2f} bits per byte", refresh=False)
    print(f"Loss on held-out text: {before:.2f} -> {evaluate(model, held_out):.2f} bits per byte.")

    print("\nThe first steps again, on the plain definition:\n  step  headwater  reference")
    expected = train(new_model(args.mixer, reference, args.device), training, args.steps)
    for step, (ours, theirs) in enumerate(zip(losses[:COMPARED_STEPS], expected, strict=False), start=1):
        print(f"{step:6}{ours:11.4f}{theirs:11.4f}")

    prompt = args.prompt.encode() if args.prompt else text[:32]
    sample = prompt + generate(model, as_tensor(prompt, args.device), args.generate)
    print(f"\nGenerated through the decode kernels:\n\n{sample.decode(errors='replace')}")


if __name__ == "__main__":
    main()
