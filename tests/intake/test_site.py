"""An event cannot read or write outside the site's two roots, or overwrite."""

import json

import pytest

import ckptcore
from ckptflow.intake.jobs import make_job
from ckptflow.intake.site import Payload, Site
from tests.support.tensors import assert_same, exported, save_dcp, save_hf, weights


@pytest.fixture
def run(tmp_path):
    runs, models, secret = (tmp_path / name for name in ("runs", "models", "runs-secret"))
    save_dcp(weights(), runs / "ok")
    save_hf(weights(seed=1), secret, {"model_type": "secret"})
    (runs / "link").symlink_to(secret)
    save_dcp(weights(), runs / "leaky")
    (runs / "leaky" / "tokenizer.json").symlink_to(secret / "config.json")
    (runs / "weights").mkdir()
    (runs / "weights" / "model.safetensors").symlink_to(secret / "model.safetensors")
    models.mkdir()
    (models / "away").symlink_to(secret)

    def convert(payload, **defaults):
        site = Site(source_root=runs, dest_root=models, defaults=defaults)
        text = json.dumps(payload).replace("SECRET", str(secret))
        return ckptcore.convert(make_job(site, Payload.read(text)))

    return convert


PATHS = ["assets", "diff", "lora", "average", "file_map", "source_names"]


@pytest.mark.parametrize(
    "payload",
    [
        *(
            {"source": path}
            for path in (
                "SECRET",
                "../runs-secret",
                "link",
                "link/../runs-secret",
                "file://SECRET",
                "memory://x",
                "leaky",
                "weights",
            )
        ),
        *({"source": "ok", "options": {key: path}} for key in PATHS for path in ("SECRET", "link")),
        {"source": "ok", "options": {"diff": "weights"}},
        {"source": "ok", "options": {"lora": ["ok", "SECRET"]}},
        {"source": "ok", "options": {"to": "dcp", "sharding": "SECRET/config.json"}},
        {"source": "ok", "options": {"verify": "model", "reference-logits": "SECRET/x"}},
    ],
)
def test_nothing_outside_is_read(run, payload):
    with pytest.raises(ckptcore.CkptError, match="outside"):
        run(payload)


@pytest.mark.parametrize(
    "name", ["../x", "SECRET/x", "a/../../x", "away/x", "away", "", ".", ".ok.ckptflow", "ok/inner"]
)
def test_nothing_outside_is_written(run, name):
    run({"source": "ok"})
    with pytest.raises(ckptcore.OptionError, match=r"cannot name|symlink|inside the export"):
        run({"source": "ok", "name": name})


@pytest.mark.parametrize(
    "options",
    [{"overwrite": True}, {"Overwrite": "yes"}, {"dest": "x"}, {"within": "/"}, {"dask": "x"}],
)
def test_what_only_the_site_decides(run, options):
    with pytest.raises(ckptcore.OptionError, match="may not set"):
        run({"source": "ok", "options": options})


def test_defaults_may_lie_anywhere_and_an_export_is_never_replaced(run, tmp_path):
    run({"source": "ok"}, assets=tmp_path / "runs-secret")
    assert (tmp_path / "models" / "ok" / "config.json").exists()
    with pytest.raises(ckptcore.StorageError, match="already holds"):
        run({"source": "ok", "options": {"dtype": "bf16"}})
    assert_same(exported(tmp_path / "models" / "ok"), weights())
