import pytest

from rayapp import UserError
from rayapp.recipe import dump_recipe, load_recipe
from tests.helpers import ROOT

SMALLEST = "model: {architecture: {model_type: llama}}\ndata: {sources: {a: some/path}}\n"


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=SMALLEST, encoding="utf-8"):
        (tmp_path / "my recipe.yaml").write_bytes(text.encode(encoding))
        return load_recipe(tmp_path / "my recipe.yaml", overrides)

    return load


def test_model_and_sources_are_enough(load):
    recipe = load()
    assert (recipe.name, recipe.train.steps, recipe.tokenizer.train.vocab_size) == ("my-recipe", 1000, 4096)


def test_a_pretrained_model_brings_its_tokenizer_and_gentler_defaults(load):
    recipe = load("model={pretrained: org/model}")
    assert (recipe.tokenizer, recipe.train.optimizer, recipe.train.learning_rate) == (
        "org/model",
        "adamw",
        5e-5,
    )
    assert load("model={pretrained: org/model}", "train.optimizer=muon").train.optimizer == "muon"


def test_exponents_are_numbers_wherever_they_stand(load):
    recipe = load(
        "model.architecture.rms_norm_eps=1e-6", "train.steps=1e3", "data.sources.a.weight={0: 1e-2}"
    )
    assert recipe.model.architecture["rms_norm_eps"] == 1e-6
    assert recipe.train.steps == 1000
    assert recipe.data.sources["a"].weight == {0: 0.01}


def test_a_saved_recipe_loads_as_itself(load):
    recipe = load("data.sources.a.weight={0: 1, 8: 2}", "name='1e3'", "sweep={trials: 8}")
    assert load(text=dump_recipe(recipe)) == recipe


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_recipes_saved_on_windows(load, encoding):
    assert load(text=SMALLEST.replace("\n", "\r\n"), encoding=encoding) == load()


def test_an_override_changes_one_use_of_an_anchor(load):
    text = "model: {pretrained: m}\ndata: {sources: {a: &same {path: p, weight: 1}, b: *same}}"
    assert [source.weight for source in load("data.sources.a.weight=5", text=text).data.sources.values()] == [
        5,
        1,
    ]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.learnig_rate=1", "train: unknown key 'learnig_rate'. Did you mean 'learning_rate'"),
        ("tokenizer.train.vocab=300", "tokenizer.train: unknown key 'vocab'. Did you mean 'vocab_size'"),
        (
            "tokenizer.train.vocab_size=10",
            "tokenizer.train.vocab_size: should be greater than or equal to 257",
        ),
        ("train.steps=-1", "train.steps: should be greater than 0, not -1"),
        ("train.learning_rate=.nan", "train.learning_rate: should be a finite number"),
        ("train.optimizer=sgd", "train.optimizer: should be 'muon', 'adamw' or 'adamw8bit', not 'sgd'"),
        ("train={steps: 1, epochs: 1}", "not both"),
        ("cluster.workers=many", "cluster.workers: must be 'auto', a whole number"),
        ("cluster.workers=[3, 2]", "or [min, max], not [3, 2]"),
        ("cluster.workers=[0, 2]", "or [min, max]"),
        ("cluster={workers: 3, devices: [0, 1]}", "'devices' names fewer"),
        ("cluster.devices=[1, 1]", "name each GPU once"),
        ("cluster.gpu_memory_limit=40", "cluster.gpu_memory_limit: should be less than or equal to 1"),
        ("train.keep_checkpoints=0", "must be 'all' or a whole number above 0"),
        ("data.split=a,b", "data.split: give the train, validation and test shares"),
        ("data.sources.a.weight=-1", "data.sources.a.weight: a weight is a number of 0 or more"),
        ("data.sources.a.weight={5: 1}", "starts at step 0"),
        ("data.sources.a.weight={0: 1, 5: 0}", "weight 0 from step 6"),
        ("data.sources.b.weight=1", "data.sources.b: 'path' is required"),
        ("model.pretrained=gpt2", "either 'pretrained'"),
        ("name=../elsewhere", "cannot name a run folder"),
        ("name=tokens", "cannot name a run folder"),
        ("train.steps", "is not an override"),
        ("name.first=1", "Cannot set name.first"),
    ],
)
def test_mistakes_name_their_key(load, override, message):
    with pytest.raises(UserError) as caught:
        load(override)
    assert message in str(caught.value)


def test_epochs_take_no_weights(load):
    with pytest.raises(UserError, match="takes no weights"):
        load("train.epochs=1", "data.sources.a.weight=2")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SMALLEST + "data: {}\n", r"recipe\.yaml:3: .*'data' is given twice"),
        ("model:\n\tpretrained: x", r"recipe\.yaml:2: not valid YAML"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("- a list", "a recipe is a YAML mapping"),
        (
            "a: &a0 [x]\n" + "".join(f"b{n}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40)),
            "expands to over",
        ),
    ],
)
def test_files_that_are_no_recipe(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text=text)


@pytest.mark.parametrize("name", ["demo", "gpt2-124m", "sweep-lr", "sweep-blend"])
def test_shipped_recipes_describe_valid_models(name):
    from rayapp.models.config import load_config

    assert load_config(load_recipe(ROOT / f"configs/{name}.yaml")).num_hidden_layers > 0


def test_names_stay_as_they_are_written(load):
    recipe = load(text="name: 010\nmodel: {pretrained: m}\ndata: {sources: {no: norwegian}}")
    assert (recipe.name, list(recipe.data.sources), load("name=1.10").name) == ("010", ["no"], "1.10")


@pytest.mark.parametrize(
    "override",
    [
        "seed=N",
        "train.learning_rate=0.N",
        "data.split=N,1",
        "train.init_from=run@N",
        "data.sources.b.weight.N=1",
    ],
)
def test_a_number_of_five_thousand_digits(recipe, override):
    with pytest.raises(UserError, match=r"a number has 5,00\d digits") as caught:
        load_recipe(recipe, [override.replace("N", "9" * 5000)])
    assert len(str(caught.value)) < 300


def test_a_number_of_five_thousand_digits_in_a_file(tmp_path):
    (tmp_path / "long.yaml").write_text(f"name: a\nseed: {'9' * 5000}\n")
    with pytest.raises(UserError, match=r"long\.yaml:2: .*a number has 5,000 digits"):
        load_recipe(tmp_path / "long.yaml")
