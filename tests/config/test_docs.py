import runpy

from tests.support.commands import ROOT


def test_the_settings_page_is_up_to_date():
    page = runpy.run_path(str(ROOT / "docs/settings.py"))["page"]()
    assert page == (ROOT / "docs/settings.md").read_text(encoding="utf-8"), "run: python docs/settings.py"
