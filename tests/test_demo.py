import yaml

from rcal_dist.config import presets
from tests.support.commands import succeeds
from tests.support.images import write_file


def test_on_real_digits_the_default_recipe_beats_plain_training(tmp_path, monkeypatch):
    """`rcal demo`, on a third of its schedule."""
    preset = yaml.safe_load((presets.PRESETS / "demo.yaml").read_text())
    preset["pretrain"]["epochs"], preset["finetune"]["epochs"] = 6, 4
    write_file(tmp_path / "presets/demo.yaml", yaml.safe_dump(preset))
    monkeypatch.setattr(presets, "PRESETS", tmp_path / "presets")

    lines = succeeds("demo", "--out", tmp_path / "demo").stdout.splitlines()
    header, *rows, last = (line for line in lines if not line.startswith("warning:"))
    table = {
        name: dict(zip(header.split(), map(float, cells), strict=True))
        for name, *cells in map(str.split, rows)
    }
    assert list(table) == ["rcal+", "rcal", "erm"]
    assert table["rcal+"]["balanced_top1"] > table["erm"]["balanced_top1"] + 10
    assert table["rcal+"]["few"] > table["erm"]["few"] + 20
    assert (
        last == f"The report is {tmp_path / 'demo/report.html'}" and (tmp_path / "demo/report.html").exists()
    )
