import re

import pytest
from helpers import ROOT, make_recipe, make_support

from fsod import InputError
from fsod.config.recipe import RECIPE_FIELDS, Recipe


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"img_size": 64}, "unknown option `img_size`; did you mean `imgsz`?"),
        ({"strategy": "all"}, "invalid value 'all' for strategy: it should be 'det', 'head' or 'full'"),
        ({"recipe_values": {"mosiac": 0}}, "did you mean `mosaic`?"),
        ({"recipe_values": {"steps": 0}}, "invalid value 0 for steps"),
        ({"recipe_values": {"mirror": 2}}, "invalid value 2 for mirror"),
        ({"recipe_values": {"zoom": (2, 1)}}, "the smaller bound should be first"),
        ({"recipe_values": {"imgsz": 100}}, "multiple of 32"),
        ({"recipe_values": {"optimizer": "adam"}}, "invalid value 'adam' for optimizer"),
        ({"recipe_values": {"epochs": 3}, "epochs": 4}, "epochs is 4 as an option and 3 in recipe_values"),
        ({"recipe_values": {"steps": 3}, "epochs": 4}, "epochs=4 and steps=3 each set the length"),
        ({"recipe_values": {"whiten": True}, "recipe": "paper"}, 'no effect without optimizer="muon"'),
        ({"recipe_values": {"patience": 2}}, "no effect without --select best"),
    ],
)
def test_invalid_option_error_names_option_and_fix(options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        make_recipe(make_support(25), **options)


@pytest.mark.parametrize("name", ["lean", "paper"])
@pytest.mark.parametrize("option", [{"epochs": 50}, {"imgsz": 320}, {"batch": 2}, {"lr": 0.004}])
def test_option_and_recipe_value_are_equivalent(name, option):
    assert make_recipe(make_support(25), recipe=name, recipe_values=option) == make_recipe(
        make_support(25), recipe=name, **option
    )


@pytest.mark.parametrize("name", ["lean", "paper"])
def test_recipe_round_trips_through_flat_keys(name):
    recipe = make_recipe(make_support(25), recipe=name)
    assert Recipe.from_flat(recipe.to_flat()) == recipe


@pytest.mark.parametrize("values", [{"optimizer": "sgd"}, {"layout": "mosaic"}, {"keep_class_branch": False}])
def test_recipe_value_selects_variant(values):
    assert values.items() <= make_recipe(make_support(25), recipe_values=values).to_flat().items()


def test_every_recipe_field_is_documented():
    documented = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/recipes.md").read_text(), re.MULTILINE)
    assert sorted(documented) == sorted(RECIPE_FIELDS)
