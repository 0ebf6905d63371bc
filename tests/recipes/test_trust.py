"""A checkpoint is data. Each planted call would make the folder `ran`."""

import io
import json
import os
import pickle
import shutil
from pathlib import Path

import fiddle
import nemo_run as run
import pytest
import torch
import transformers

from examples.focal_loss import FocalLoss
from nemo_distloss import _console
from nemo_distloss.cli.main import main
from nemo_distloss.data.module import Tokenizer
from nemo_distloss.models.checkpoint.context import Call, Name, Opaque
from nemo_distloss.models.checkpoint.rebuild import rebuild
from nemo_distloss.models.checkpoint.vetting import check_entries, check_index
from nemo_distloss.models.hub.load import Weights
from nemo_distloss.recipes.factories import distloss_gpt
from tests.nemo.harness import hand_world_to_lightning
from tests.recipes.harness import QUICK, SMALL, evaluate, lines, train

FIXTURES = Path(__file__).parents[1] / "fixtures"
SAME = "model.num_layers=1 model.hidden_size=8 model.ffn_hidden_size=8 model.num_attention_heads=2"
SAME += f" data.path={FIXTURES}/text.txt"


class Planted:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


@pytest.fixture
def checkpoint(tmp_path):
    shutil.copytree(FIXTURES / "gpt", tmp_path / "run")
    Tokenizer().tokenizer.save_pretrained(tmp_path / "run/tokenizer")
    yield tmp_path / "run/checkpoints/step=1-last"
    assert not (tmp_path / "ran").exists()


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def in_the_index(weights, call):
    (weights / ".metadata").write_bytes(pickle.dumps(call))


def in_the_common_state(weights, call):
    torch.save(torch.load(weights / "common.pt") | {"more": call}, weights / "common.pt")


def in_an_extra_state(weights, call):
    index, content = pickle.loads((weights / ".metadata").read_bytes()), saved([call])
    place = next(place for key, place in index.storage_data.items() if "_extra_state" in key.fqn)
    place.relative_path, place.offset, place.length = "more.distcp", 0, len(content)
    (weights / "more.distcp").write_bytes(content)
    (weights / ".metadata").write_bytes(pickle.dumps(index))


@pytest.mark.parametrize("plant", [in_the_index, in_the_common_state, in_an_extra_state])
def test_a_pickle_is_refused_by_name(megatron_ranks, tmp_path, checkpoint, plant):
    plant(checkpoint / "weights", Planted(tmp_path / "ran"))
    refused = r"holds posix\.mkdir, .* model\.trust_checkpoint=true"
    train(megatron_ranks, tmp_path / "run", SAME, refused=refused)
    train(megatron_ranks, tmp_path / "new", f"model.source={checkpoint} parallel.dp=2", refused=refused)
    assert main(["export", str(checkpoint), str(tmp_path / "out")]) == (plant is in_the_index)


@pytest.mark.parametrize(
    "wrap",
    [lambda call: io.BytesIO(saved(call)), lambda call: torch.tensor(list(pickle.dumps(call)), dtype=torch.uint8)],
)
def test_so_is_one_that_transformer_engine_would_open(tmp_path, checkpoint, wrap):
    in_an_extra_state(checkpoint / "weights", wrap(Planted(tmp_path / "ran")))
    with pytest.raises(ValueError, match=r"holds posix\.mkdir"):
        check_entries(check_index(checkpoint / "weights", False), False)


def test_files_that_nemo_would_follow_are_refused(checkpoint):
    (checkpoint / "weights/modelopt_state").mkdir()
    with pytest.raises(ValueError, match="holds modelopt_state"):
        check_index(checkpoint / "weights", False)


@pytest.mark.parametrize(
    "name",
    [
        Name("os", "mkdir"),
        Name("builtins", "eval"),
        Name("subprocess", "Popen"),
        Name("torch", "load"),
        Name("torch.nn.functional", "handle_torch_function"),
        Name("nemo_distloss.runs.store.lock", "os.mkdir"),
        Name("nemo_distloss.stored", "RunFolder"),
        Name("megatron.core.transformer.spec_utils", "ModuleSpec"),
        Name("nemo.collections.common.tokenizers", "AutoTokenizer"),
        Name("planted", "Anything"),
    ],
    ids=str,
)
def test_the_context_may_call_nothing_else(tmp_path, checkpoint, monkeypatch, name):
    (tmp_path / "planted.py").write_text(f"import os; os.mkdir('{tmp_path}/ran')")
    monkeypatch.syspath_prepend(tmp_path)
    for value in (name, Call(name, {0: f"{tmp_path}/ran"}), Opaque(name)):
        config = Call(Name("nemo.collections.llm", "GPTConfig"), {"activation_func": [value]})
        with pytest.raises(ValueError, match=f"holds (a pickled )?{name}"):
            rebuild(checkpoint, "model", config, False)


def test_a_source_is_read_only_as_far_as_it_is_needed(megatron_ranks, tmp_path, checkpoint):
    context = checkpoint / "context/io.json"
    context.write_text(context.read_text().replace("nemo.lightning.pytorch.optim", "someones.optim"))
    assert train(megatron_ranks, tmp_path / "new", f"model.source={checkpoint}")
    context.write_text(context.read_text().replace('"torch.nn.functional"', '"os"').replace('"silu"', '"mkdir"'))
    train(megatron_ranks, tmp_path / "other", f"model.source={checkpoint}", refused=r"io\.json holds os\.mkdir")


def train_on_the_focal_loss(folder):
    hand_world_to_lightning()
    recipe = distloss_gpt(overrides=f"{SMALL} {QUICK} out_dir={folder}")
    recipe.trainer.callbacks[0].loss = run.Config(FocalLoss)
    try:
        fiddle.build(recipe)()
    finally:
        _console.restore()


def test_a_users_own_loss_opens_if_it_is_imported_or_trusted(megatron_ranks, tmp_path):
    megatron_ranks(1, train_on_the_focal_loss, tmp_path)
    expected = pytest.approx(lines(tmp_path / "validation.jsonl")[-1]["val_focal"])
    assert evaluate(megatron_ranks, tmp_path)["val_loss"] == expected
    context = tmp_path / "checkpoints/step=2-last/context/io.json"
    context.write_text(context.read_text().replace("examples.focal_loss", "tests.recipes.new.recipes.focal"))
    evaluate(megatron_ranks, tmp_path, refused="FocalLoss, from a module that this program has not imported")
    assert evaluate(megatron_ranks, tmp_path, "model.trust_checkpoint=true")["val_loss"] == expected


def test_a_tokenizers_code_is_refused(tmp_path, checkpoint, capsys):
    folder = tmp_path / "run/tokenizer"
    (folder / "own.py").write_text(f"import os; os.mkdir('{tmp_path}/ran')")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    for command in (f"export {tmp_path}/run {tmp_path}/out", f"train data.tokenizer={folder} out_dir={tmp_path}/new"):
        assert main(command.split()) == 1
        assert "remote code" in capsys.readouterr().err


def test_a_hub_models_code_is_not_run_and_its_damage_is_named(tmp_path, checkpoint):
    source = shutil.copytree(FIXTURES / "source", tmp_path / "source")
    (source / "custom_generate").mkdir()
    (source / "custom_generate/generate.py").write_text(f"import os; os.mkdir('{tmp_path}/ran')")
    embeddings = Weights(str(source)).get("embedding.word_embeddings.weight", ())
    assert len(embeddings) == transformers.AutoConfig.from_pretrained(source).vocab_size
    (source / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(ValueError, match=r"the weights of .* are damaged"):
        Weights(str(source))
