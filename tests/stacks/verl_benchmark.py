"""Times verl's Megatron engine with the fused head and without, on the CPU in fp32.

.venv-stacks/bin/python -m tests.stacks.verl_benchmark
"""

import tempfile

import torch
import torch.distributed as dist

from nemo_distloss.cli.bench.measure import Case, measure, peak_memory
from tests.stacks.verl_harness import for_engine, new_engine, policy_loss, rollouts, write_model

VOCABULARY = 151936  # Qwen's
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
SEQUENCES, LENGTH, MICRO_BATCH_SIZE, ROUNDS = 10, 256, 5, 3
CPU = torch.device("cpu")


def example(vocabulary):
    """Half of each sequence is its prompt, and 60% of the sequences have no advantage."""
    torch.manual_seed(0)
    ids = torch.randint(2, vocabulary, (SEQUENCES, LENGTH))
    mask = torch.ones(SEQUENCES, LENGTH // 2)
    advantages = mask * torch.randn(SEQUENCES, 1) * (torch.arange(SEQUENCES) % 5 < 2)[:, None]
    return rollouts(ids, torch.ones_like(ids), mask, advantages=advantages, old_log_probs=0 * mask)


def steps(folder, library, vocabulary):
    """As verl's trainer calls them by default: with the entropy in inference, and without it in training."""
    engine = new_engine(folder, library, lr=0.0)
    data = example(vocabulary)
    options = {"micro_batch_size": MICRO_BATCH_SIZE, "temperature": 1.0}

    def infer_batch():
        with engine.eval_mode():
            output = engine.infer_batch(for_engine(data, calculate_entropy=True, **options))["model_output"]
        return [output[name].values().view(SEQUENCES, -1)[:, LENGTH // 2 - 1 : -1] for name in ("log_probs", "entropy")]

    def train_batch():
        with engine.train_mode():
            output = engine.train_batch(for_engine(data, **options), policy_loss())
        return [torch.tensor(float(output["metrics"]["grad_norm"]))]

    data["old_log_probs"] = infer_batch()[0]  # so no token is clipped
    train_batch()  # which makes the optimizer's state
    return {"infer_batch": infer_batch, "train_batch": train_batch}


def main(folder):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = write_model(f"{folder}/model", vocab_size=VOCABULARY, **SIZES)
    engines = {"ours": steps(model, "nemo_distloss.verl", VOCABULARY), "stock": steps(model, None, VOCABULARY)}
    engines["without a head"] = steps(write_model(f"{folder}/body", vocab_size=8, **SIZES), None, 8)
    peaks = {}
    for engine, calls in engines.items():  # before any timing, after which the heap is never given back
        for call, run in calls.items():
            with peak_memory(CPU) as peaks[call, engine]:
                run()
    for call in ("infer_batch", "train_batch"):
        runs = {engine: calls[call] for engine, calls in engines.items()}
        floors = {"without a head": runs.pop("without a head")}
        result = measure(Case(call, runs, floors), ROUNDS, CPU)
        assert not result["problems"], result["problems"]
        for row in result["rows"]:
            print(f"{call}, {row['name']}: {row['ms']:,.0f} ms, {peaks[call, row['name']][0]:,.0f} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
