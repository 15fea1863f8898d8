"""The registry of model families, and that nothing else knows one family from another."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import paceline
from paceline.errors import PacelineError
from paceline.models.dims import ModelDims
from paceline.models.families.base import ModelFamily
from paceline.models.families.registry import families, family_of
from paceline.models.megatron.weight_map import Split, pieces
from paceline.models.reference import with_table

ROOT = Path(paceline.__file__).parents[1]
FAMILY_BLIND = ["paceline", "refit", "rollout_svc", "trainer_svc"]
"""The packages in which only `paceline/models/families` may tell families apart."""
DIMS = ModelDims.of({"hidden_size": 8, "num_attention_heads": 2, "vocab_size": 4})


def family_tests(source):
    """Yields the lines that name a listed family, or compare or search a `model_type`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Constant(value=str(text)) if text in families():
                yield node.lineno
            case ast.Compare() | ast.Match() | ast.Attribute(attr="startswith" | "endswith"):
                if "model_type" in ast.unparse(getattr(node, "subject", node)):
                    yield node.lineno


def run_python(code, folder):
    subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)


def test_only_the_families_test_model_type():
    files = [path for package in FAMILY_BLIND for path in (ROOT / package).rglob("*.py")]
    others = [path for path in files if path.parent != ROOT / "paceline/models/families"]
    assert others
    assert not [f"{path}:{line}" for path in others for line in family_tests(path.read_text())]


@pytest.mark.parametrize(
    "source",
    ['c.model_type == "new"', 'c["model_type"] in X', 'c.model_type.startswith("q")', '["llama"]'],
)
def test_a_test_of_model_type_is_noticed(source):
    assert list(family_tests(source))


def test_the_registry_imports_no_torch():
    code = """
import sys
from paceline.models.families.registry import families
assert families()["qwen3_vl"]
assert not {"torch", "transformers", "megatron", "vllm"} & set(sys.modules)
"""
    run_python(code, ROOT)


def test_one_new_file_adds_a_family(tmp_path):
    shutil.copytree(ROOT / "paceline", tmp_path / "paceline")
    (tmp_path / "paceline/models/families/new.py").write_text("""
from paceline.models.families.llama import Llama
class New(Llama):
    model_types = ("new",)
""")
    code = """
from paceline.models.families.registry import family_of
assert family_of("new").megatron_weights
"""
    run_python(code, tmp_path)


def test_every_listed_model_type_is_known_to_transformers():
    assert set(families()) <= set(transformers.CONFIG_MAPPING)


def test_the_table_in_the_docs_is_current():
    page = (ROOT / "docs/models.md").read_text("utf-8")
    assert all(f"`{model_type}`" in page for model_type in families())
    assert with_table(page) == page, "run `make docs`"


def test_an_unlisted_model_gets_the_default_family():
    family, config = family_of("bloom"), transformers.BloomConfig()
    assert type(family) is ModelFamily
    assert family.megatron_lacks(config) == "the bloom architecture"


@pytest.mark.parametrize(
    "name",
    [
        "embedding.position_embeddings.weight",
        "decoder.layers.0.self_attention.core_attention.softmax_offset",
        "decoder.layers.0.self_attention.linear_qkv.bias",
    ],
)
def test_an_unknown_megatron_parameter_is_an_error(name):
    with pytest.raises(PacelineError, match=f"Llama maps no weight to Megatron's {name}"):
        pieces(name, family_of("llama"), DIMS, Split())
