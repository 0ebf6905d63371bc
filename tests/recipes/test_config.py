from pathlib import Path

import pytest

from nemo_distloss import configs
from nemo_distloss.recipes import recipes
from nemo_distloss.runs.config.compose import as_yaml, load, resolve, schema_of
from nemo_distloss.runs.config.keys import keys_of
from nemo_distloss.runs.config.settings import from_overrides
from nemo_distloss.runs.config.validate import validate


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("loss.label_smothing=0.1", "no key loss.label_smothing; the nearest is loss.label_smoothing"),
        ("loss.beta=0.1", "no key loss.beta"),
        ("data.packed=true", "no key data.packed"),
        ("model=tinny", "no model=tinny; the choices are .*tiny"),
        ("loss=dpo", "recipe=gpt takes loss=masked_token"),
        ("trainer.max_steps=many", "trainer.max_steps: .*many"),
        ("trainer.max_steps", "key=value"),
        ("parallel.tp=3", "model.num_attention_heads = 4 must be a multiple of parallel.tp = 3"),
        ("parallel.pp=3", "model.num_layers = 4 .* parallel.pp = 3"),
        ("parallel.cp=3", r"data.seq_length = 128 .* 2 \* parallel.cp = 6"),
        ("parallel.dp=3", r"data.global_batch_size = 8 .* data.micro_batch_size \* parallel.dp"),
        ("model.num_query_groups=0", "model.num_query_groups must be positive"),
        ("model.init_std=-1", "model.init_std must be positive"),
        ("trainer.lr=nan", "trainer.lr cannot be NaN"),
        ("trainer.lr=null", "trainer.lr needs a value, got null"),
        ("trainer.seed=4294967296", "trainer.seed must be in"),
        pytest.param("trainer.lr=" + "[" * 2000 + "]" * 2000, "nested too deeply", id="nested"),
        ("data.seq_length=1000000000", "data.seq_length must be below the limit of 1,000,000,000"),
        ("data.micro_batch_size=1000000000", "data.micro_batch_size must be below the limit"),
        ("data.global_batch_size=1000000000000", "data.global_batch_size must be below the limit"),
        ("trainer.max_steps=1000000000", "trainer.max_steps must be below the limit"),
        ("trainer.epochs=1e30", "trainer.epochs must be below the limit"),
        ("trainer.epochs=0", "trainer.epochs must be positive"),
        ("trainer.epochs=2 trainer.max_steps=5", "one of trainer.max_steps and trainer.epochs"),
        ("parallel.tp=0", "parallel.tp must be at least 1"),
        ("parallel.ep=2", "need a model with experts"),
        ("recipe=moe parallel.ep=2", r"parallel.dp \* parallel.tp \* parallel.cp = 1 .* parallel.ep"),
        ("recipe=moe parallel.dp=2 parallel.ep=2 model.moe.num_experts=5", "model.moe.num_experts = 5"),
        ("recipe=dpo loss.kind=hinge loss.label_smoothing=0.1", "has no label_smoothing"),
        ("loss.schedule=fast", "schedule must be .*recompute.*fast"),
        ("loss.chunk_size=0", "chunk_size must be"),
        ("loss.fused_head=false loss.schedule=keep", "options of the fused head, and fused_head is false"),
        ("recipe=dpo loss.schedule=chunk", "loss.schedule=chunk serves only a sum over tokens"),
        ("recipe=embedding loss.schedule=keep", "no key loss.schedule"),
        ("model.source=gpt2 model.num_layers=2", "model.num_layers cannot be set"),
        ("recipe=moe model.moe.expert_bias=true", "needs model.moe.score_function=sigmoid"),
        ("recipe=moe model.moe.num_groups=3 model.moe.group_topk=1", "4 must be a multiple of num_groups = 3"),
        ("model.pooling=cls", "model.pooling is for an embedding model"),
        ("recipe=embedding model.pooling=max", "model.pooling must be one of 'mean', 'cls', 'last'"),
        ("recipe=embedding loss.pool=all", "pool must be one of 'micro_batch', 'step'"),
        ("recipe=embedding loss.pool=step loss.global_in_batch_negatives=false", "always pools over DP"),
        ("recipe=moe model.moe.num_groups=2", "num_groups and group_topk go together"),
        ("recipe=moe model.moe.shared_gate=true", "needs model.moe.shared_ffn_size"),
        ("recipe=moe model.moe.layer_freq=0", "model.moe.layer_freq must be positive"),
        ("recipe=moe model=tiny_bert", "model.family, for recipe=moe, must be one of 'llama', got"),
        ("model.hidden_size=36", r"model.hidden_size = 36 .* 2 \* model.num_attention_heads"),
        ("model=pretrained", "model.source"),
        ("data.path=nowhere.txt", "nowhere.txt does not exist"),
        ("data.path=nowhere/*.csv", "matches no file"),
        ("data.format=csv", "data.format needs a data.path"),
        ("recipe=sft data.path=README.md data.format=text", "data.format, for recipe=sft, must be one of"),
        ("data.validation_path=README.md data.validation_fraction=0.1", "validation_fraction cannot be set with it"),
        ("data.path=README.md data.validation_path=README.md", "leaves nothing to train on"),
        ("model.lora.rank=4", "model.lora is for fine-tuning, .* recipe=gpt takes none"),
        ("recipe=sft model.lora.alpha=4", "model.lora needs model.lora.rank"),
        ("recipe=sft model.lora.rank=3 parallel.tp=2", "model.lora.rank = 3 must be a multiple of parallel.tp"),
        ("recipe=sft model.lora.rank=4 model.lora.targets=[q_proj]", "must be one of 'linear_qkv', .* got 'q_proj'"),
        ("recipe=sft model=moe_top2 model.lora.rank=4 model.lora.targets=linear_fc1", "leaves nothing to train"),
    ],
)
def test_what_cannot_run_is_refused_by_its_keys(overrides, message):
    Path("README.md").write_text("Some text.")
    with pytest.raises(ValueError, match=message):
        load(recipes(), overrides.split())


@pytest.mark.parametrize("recipe", recipes())
def test_a_printed_config_loads_again(tmp_path, recipe):
    config = load(recipes(), [f"recipe={recipe}", "parallel.tp=2", *["model.teacher=gpt2"] * (recipe == "distill")])
    (tmp_path / "run.yaml").write_text(as_yaml(config))
    assert as_yaml(load(recipes(), [], tmp_path / "run.yaml")) == as_yaml(config)


def test_a_tilde_is_the_home_folder():
    assert load(recipes(), ["out_dir=~/run"]).out_dir == str(Path.home() / "run")


def test_every_preset_loads():
    recipe_of = {
        "tiny_bert": "bert",
        "bert": "bert",
        "sentences": "bert",
        "in_batch": "embedding",
        "hard_negative": "embedding",
        "dpo": "dpo",
        "reward": "reward",
        "distillation": "distill",
        "conversations": "sft",
    }
    for file in Path(configs.__file__).parent.glob("*/*.yaml"):
        source = ["model.source=gpt2"] * (file.stem == "pretrained")
        source += ["model.teacher=gpt2"] * file.stem.startswith("distill")
        assert load(
            recipes(), [f"recipe={recipe_of.get(file.stem, 'gpt')}", f"{file.parent.name}={file.stem}", *source]
        ).out_dir


def test_a_users_hydra_file(tmp_path):
    text = "defaults:\r\n  - config\r\n  - override /model: llama3_8b\r\n  - _self_\r\n\r\n"
    text += "Trainer:\r\n  LR: 1e-4\r\n  max_steps: 7\r\nout_dir: résumé\r\n"
    (tmp_path / "run.yaml").write_bytes(text.encode("utf-8-sig"))
    config = load(recipes(), ["trainer.max_steps=9"], tmp_path / "run.yaml")
    assert (config.model.num_layers, config.trainer.lr, config.trainer.max_steps, config.out_dir) == (
        32,
        1e-4,
        9,
        "résumé",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer:\n  lr: 1\n  lrr: 2\n", "line 3: there is no key trainer.lrr"),
        ("trainer:\n  lr: 1\n  LR: 2\n", "line 3: trainer.lr is given twice"),
        ("trainer:\n\tlr: 1\n", "line 2: found character"),
        ("out_dir: !!python/object/apply:os.getcwd []\n", "could not determine a constructor"),
        ("", "is empty"),
        ("- recipe\n", "must be a mapping"),
    ],
)
def test_a_bad_file_is_named_by_its_line(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        load(recipes(), [], tmp_path / "run.yaml")


def from_yaml(tmp_path, text):
    (tmp_path / "run.yaml").write_text(text)
    return load(recipes(), file=tmp_path / "run.yaml")


@pytest.mark.parametrize("text", ["1.10", "007", "1e3", "1_000", "true", "2026-13-45", "0x1F", "nan", "1:30"])
def test_text_stays_text(tmp_path, text):
    for config in (
        load(recipes(), [f"out_dir={text}", f"data.cache_dir={text}"]),
        from_yaml(tmp_path, f"out_dir: {text}\ndata:\n  cache_dir: {text}"),
    ):
        assert config.out_dir == config.data.cache_dir == text


def test_a_key_left_empty_keeps_its_default(tmp_path):
    text = "defaults:\nrecipe:\nout_dir:\nparallel:\nmodel:\n  num_layers:\n  lora:\ntrainer:\n  lr:\n"
    assert as_yaml(from_yaml(tmp_path, text)) == as_yaml(
        load(
            recipes(),
        )
    )
    assert from_yaml(tmp_path, "defaults:\n  - trainer: large\ntrainer:\n  min_lr:\n").trainer.min_lr is None
    assert from_yaml(tmp_path, "model:\n  source: some/model\ntrainer:\n  lr:\n").trainer.lr == 2e-5


@pytest.mark.parametrize(
    ("recipe", "key"),
    [("gpt", "moe.capacity_factor"), ("gpt", "family"), ("moe", "moe"), ("sft", "lora.rank"), ("sft", "lora.alpha")],
)
def test_an_empty_key_neither_makes_nor_removes_a_group(tmp_path, recipe, key):
    assert from_yaml(tmp_path, f"recipe: {recipe}\nmodel.{key}:\n").model == load(recipes(), [f"recipe={recipe}"]).model


@pytest.mark.parametrize("text", ["a: " + "[" * 5000 + "]" * 5000, "{a: " * 5000 + "}" * 5000, "a: &a {b: *a}"])
def test_deep_nesting_is_named(tmp_path, text):
    with pytest.raises(ValueError, match=r"run\.yaml is nested too deeply"):
        from_yaml(tmp_path, text)


@pytest.mark.parametrize("level", ["[{}]", "{{<<: [{}]}}"])
def test_aliases_of_aliases_are_refused(tmp_path, level):
    levels = [f"k{n}: &k{n} " + level.format(", ".join([f"*k{n - 1}"] * 9)) for n in range(1, 12)]
    with pytest.raises(ValueError, match="more than the limit of 10,000 values"):
        from_yaml(tmp_path, "\n".join(["k0: &k0 {a: 1}", *levels]))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", (None, 0, 0.01)),
        ("model.moe.aux_loss=0.02", (None, 0.02, 0)),
        ("model.moe.aux_loss=0", (None, 0, 0)),
        ("model.moe.balance_over_dp=true", (None, 0.01, 0)),
        ("model=moe_top2", (1.25, 0.01, 0)),
    ],
)
def test_the_balance_loss_is_the_one_that_was_asked_for(overrides, expected):
    moe = load(recipes(), ["recipe=moe", *overrides.split()]).model.moe
    assert (moe.capacity_factor, moe.aux_loss, moe.seq_aux_loss) == expected


@pytest.mark.parametrize("recipe", ["moe", "dpo", "embedding"])
def test_no_number_may_be_nan_or_negative(recipe):
    numbers = [
        key
        for key, kinds in keys_of(schema_of(recipes(), recipe, load(recipes(), [f"recipe={recipe}"]).loss.name)).items()
        if {int, float} & set(kinds)
    ]
    group = "" if recipe == "moe" else "loss."
    for key in (key for key in numbers if key.startswith(group) and "lora" not in key and key != "loss.gamma"):
        for value in ("nan", "-1"):
            with pytest.raises(ValueError, match=key.rpartition(".")[2]):
                load(recipes(), [f"recipe={recipe}", f"{key}={value}"])


def test_the_interleaved_pipeline_that_would_deadlock_is_refused():
    layout = ["parallel.pp=2", "parallel.vp=2", "model.num_layers=4", "data.global_batch_size=8"]
    with pytest.raises(ValueError, match="needs at least 4 micro-batches"):
        load(recipes(), ["recipe=sft", *layout, "data.micro_batch_size=4"])
    assert load(recipes(), ["recipe=sft", *layout, "data.micro_batch_size=2"]).parallel.vp == 2
    assert load(recipes(), ["recipe=gpt", *layout, "data.micro_batch_size=4"]).parallel.vp == 2
    deeper = ["recipe=sft", "parallel.pp=4", "parallel.vp=2", "model.num_layers=8", "data.global_batch_size=8"]
    with pytest.raises(ValueError, match="needs at least 8 micro-batches"):
        load(recipes(), [*deeper, "data.micro_batch_size=2", "trainer.accelerator=cpu"])
    assert load(recipes(), [*deeper, "data.micro_batch_size=2", "trainer.accelerator=gpu"]).parallel.vp == 2


def test_validating_a_config_changes_nothing():
    overrides = ["recipe=sft", "model=moe_top2", "parallel.tp=2", "model.lora.rank=2", "model.lora.targets=linear_proj"]
    config = resolve(recipes(), list(from_overrides(overrides)))
    before = as_yaml(config)
    validate(config, config.definition)
    assert as_yaml(config) == before


def test_the_names_of_the_loss_keys_are_the_fields():
    for choice in (choice for recipe in recipes().values() for choice in recipe.losses.values()):
        assert choice.key_names() == list(keys_of(choice.key_schema()))
