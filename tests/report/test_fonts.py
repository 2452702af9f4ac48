import io
import warnings

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from melrl.report import compare
from tests.report.synthetic_runs import write_run

# Two rare Chinese characters, which matplotlib's own fonts lack.
COVERED, UNCOVERED = "\U00030001", "\U00030002"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    builder = FontBuilder(1000)
    glyphs = [".notdef", "one"]
    builder.setupGlyphOrder(glyphs)
    builder.setupCharacterMap({ord(COVERED): "one"})
    builder.setupGlyf({name: TTGlyphPen(None).glyph() for name in glyphs})
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Noto Sans CJK Test", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(tmp_path / "rare.ttf")
    own = [font for font in font_manager.fontManager.ttflist if "mpl-data" in font.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", own)
    font_manager.fontManager.addfont(tmp_path / "rare.ttf")


def test_a_name_gets_an_installed_font_that_has_its_characters(installed, tmp_path):
    run = write_run(tmp_path / "run", benchmarks={COVERED: 5})
    chart = compare([run], names={"GRPO": f"GRPO {COVERED}"}).chart(COVERED)
    with warnings.catch_warnings(action="error"):
        chart.savefig(io.BytesIO())
    assert chart.axes[0].title.get_fontfamily()[-1] == "Noto Sans CJK Test"


def test_a_name_that_no_font_has_is_warned_of(installed, tmp_path):
    found = compare([write_run(tmp_path / "run", benchmarks={UNCOVERED: 5})], names={"GRPO": f"x{UNCOVERED}"})
    with pytest.warns(UserWarning, match="missing from font"):
        assert found.chart().render("png")
